"""Constant matrices that compute a short 1-D correlation with few multiplications.

    y = outputᵀ [(kernel · w) ⊙ (input · x)]

Each product evaluates the polynomials at one point. Real points (Toom-Cook) cost one product
each, but lose accuracy as they multiply. A conjugate pair on the unit circle (as in a DFT) stands
in for two of them at three products. We take the fewest pairs that keep rounding errors small.
"""

import functools
from typing import NamedTuple

import numpy as np

# How far one axis may amplify rounding errors. Squared, it leaves float32 within about 1e-5.
_MAX_AMPLIFICATION = 3.5


class Bilinear(NamedTuple):
    input: np.ndarray  # (products, inputs)
    kernel: np.ndarray  # (products, taps)
    output: np.ndarray  # (products, outputs)


class Axis(NamedTuple):
    """How one axis is cut into tiles."""

    form: Bilinear
    tiles: int
    step: int  # from one tile's inputs to the next one's
    outputs: int
    pad: tuple[int, int]
    reads: np.ndarray  # (span, tiles): places in the padded input


@functools.cache
def strided_correlation(outputs: int, taps: int, stride: int) -> Bilinear:
    """A strided correlation is a sum of stride-1 correlations, one for each phase."""
    span = (outputs - 1) * stride + taps
    phases = []
    for phase in range(min(stride, taps)):
        part = _correlation(outputs, len(range(phase, taps, stride)))
        inputs = np.eye(span)[phase::stride][: part.input.shape[1]]
        kernel = np.eye(taps)[phase::stride]
        phases.append((part.input @ inputs, part.kernel @ kernel, part.output))
    return Bilinear(*(np.concatenate(parts) for parts in zip(*phases, strict=True)))


@functools.cache
def _correlation(outputs: int, taps: int) -> Bilinear:
    inputs = outputs + taps - 1
    if taps == 1:
        return Bilinear(np.eye(outputs), np.ones((outputs, 1)), np.eye(outputs))
    wanted = np.eye(inputs)[np.add.outer(np.arange(outputs), np.arange(taps)).ravel()]
    for pairs in range((inputs + 1) // 2):
        output, kernel = (_evaluations(size, inputs, pairs) for size in (outputs, taps))
        products = (output[:, :, None] * kernel[:, None, :]).reshape(len(output), -1)
        transform = np.linalg.lstsq(products.T, wanted, rcond=None)[0]
        exact = np.allclose(products.T @ transform, wanted, atol=1e-9)
        if exact and np.sum(transform**2) <= _MAX_AMPLIFICATION**2 * outputs * taps:
            return Bilinear(transform, kernel, output)
    # No accurate short cut: one product for each output and tap.
    return Bilinear(wanted, np.tile(np.eye(taps), (outputs, 1)), np.eye(outputs).repeat(taps, 0))


def _evaluations(size: int, points: int, pairs: int) -> np.ndarray:
    """Unit rows that evaluate a polynomial of `size` terms at evenly spread points."""
    power = np.arange(size)
    real = np.pi * np.arange(points - 2 * pairs)[:, None] / (points - 2 * pairs)
    rows = list(np.cos(real) ** power[::-1] * np.sin(real) ** power)
    for pair in range(pairs):
        angle = np.pi * (pair + 1) / (pairs + 1)
        rows += [np.cos(angle * power + turn * np.pi / 3) for turn in range(3)]
    matrix = np.array(rows)
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True)
