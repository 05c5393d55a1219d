"""A 2-D convolution as constant transforms around one batched matrix product.

Along each axis, three constant matrices compute a short correlation with few multiplications:

    y = outputᵀ [(kernel · w) ⊙ (input · x)]

Each product evaluates the polynomials at one point. Real points (Toom-Cook) cost one product
each, but lose accuracy as they multiply. A conjugate pair on the unit circle (as in a DFT) replaces
two of them and costs three products. We take the fewest pairs that keep rounding errors small.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_capsules._backend import Tensor
from keras_capsules.ops._windows import margins, output_size

# How far one axis may amplify rounding errors. Squared, it leaves float32 within about 1e-5.
_MAX_AMPLIFICATION = 3.5


class Bilinear(NamedTuple):
    input: np.ndarray  # (products, inputs)
    kernel: np.ndarray  # (products, taps)
    output: np.ndarray  # (products, outputs)


class Axis(NamedTuple):
    """The tiles that one axis is cut into."""

    form: Bilinear
    tiles: int
    step: int  # from one tile's inputs to the next one's
    outputs: int
    pad: tuple[int, int]
    reads: np.ndarray  # (span, tiles): positions in the padded input


@functools.cache
def strided_correlation(outputs: int, taps: int, stride: int) -> Bilinear:
    """Return the matrices of a strided correlation, as a sum of one unstrided for each phase."""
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
    target = np.eye(inputs)[np.add.outer(np.arange(outputs), np.arange(taps)).ravel()]
    for pairs in range((inputs + 1) // 2):
        output, kernel = (_evaluations(size, inputs, pairs) for size in (outputs, taps))
        products = (output[:, :, None] * kernel[:, None, :]).reshape(len(output), -1)
        transform = np.linalg.lstsq(products.T, target, rcond=None)[0]
        exact = np.allclose(products.T @ transform, target, atol=1e-9)
        if exact and np.sum(transform**2) <= _MAX_AMPLIFICATION**2 * outputs * taps:
            return Bilinear(transform, kernel, output)
    # No shorter form is accurate, so take one product for each output and tap.
    return Bilinear(target, np.tile(np.eye(taps), (outputs, 1)), np.eye(outputs).repeat(taps, 0))


def _evaluations(size: int, points: int, pairs: int) -> np.ndarray:
    """Return unit rows that evaluate a polynomial of `size` terms at evenly spread points."""
    power = np.arange(size)
    real = np.pi * np.arange(points - 2 * pairs)[:, None] / (points - 2 * pairs)
    rows = list(np.cos(real) ** power[::-1] * np.sin(real) ** power)
    for pair in range(pairs):
        angle = np.pi * (pair + 1) / (pairs + 1)
        rows += [np.cos(angle * power + third * np.pi / 3) for third in range(3)]
    matrix = np.array(rows)
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True)


_MAX_TILE = 8

# What moving one transformed value costs on a CPU, in multiply-adds of a large matrix product.
_INPUT_COST = 150
_OUTPUT_COST = 80
_KERNEL_COST = 60


@functools.cache
def _plan_axis(size: int, taps: int, stride: int, padding: str) -> Axis:
    outputs = output_size(size, taps, stride, padding)

    def products(tile: int) -> tuple[int, int]:
        return len(strided_correlation(tile, taps, stride).input) * -(-outputs // tile), tile

    tile = min(range(1, min(outputs, _MAX_TILE) + 1), key=products)
    form, tiles = strided_correlation(tile, taps, stride), -(-outputs // tile)
    reads = np.add.outer(np.arange(form.input.shape[1]), np.arange(tiles) * tile * stride)
    before = margins(size, taps, stride, padding)[0]
    after = max(int(reads.max()) + 1 - before - size, 0)
    return Axis(form, tiles, tile * stride, outputs, (before, after), reads)


def plan_axes(
    grid: tuple[int, ...], taps: tuple[int, ...], strides: tuple[int, ...], padding: str
) -> list[Axis]:
    return [_plan_axis(*axis, padding) for axis in zip(grid, taps, strides, strict=True)]


def break_even_batch(
    grid: tuple[int, ...], kernel_shape: tuple[int, ...], strides: tuple[int, ...], padding: str
) -> float:
    """Return the batch size, maybe infinite, from which the transform is faster on a CPU."""
    *taps, inputs, filters = kernel_shape
    axes = plan_axes(grid, tuple(taps), strides, padding)
    products = math.prod(len(axis.form.input) for axis in axes)
    direct = math.prod(axis.outputs for axis in axes) * math.prod(kernel_shape)
    cost_per_product = inputs * filters + _INPUT_COST * inputs + _OUTPUT_COST * filters
    saved = 0.8 * direct - products * math.prod(axis.tiles for axis in axes) * cost_per_product
    return products * inputs * filters * _KERNEL_COST / saved if saved > 0 else math.inf


def transform_conv(x: Tensor, kernel: Tensor, strides: tuple[int, ...], padding: str) -> Tensor:
    """Compute the same function as `ops.conv`, on `(batch, height, width, channels)`."""
    *taps, channels, filters = kernel.shape
    rows, columns = plan_axes(tuple(x.shape[1:3]), tuple(taps), strides, padding)
    if any(rows.pad + columns.pad):
        x = ops.pad(x, [(0, 0), rows.pad, columns.pad, (0, 0)])
    height, width = x.shape[1:3]
    x = ops.transpose(x, (1, 2, 0, 3))
    if rows.tiles == columns.tiles == 1:
        # Zero columns skip what the last window leaves over, without a copy.
        left = np.pad(rows.form.input, [(0, 0), (0, height - len(rows.reads))])
        right = np.pad(columns.form.input, [(0, 0), (0, width - len(columns.reads))])
    else:
        left, right = rows.form.input, columns.form.input
        positions = rows.reads[:, None, :, None] * width + columns.reads[None, :, None, :]
        x = ops.take(
            ops.reshape(x, (height * width, -1)), positions.ravel().astype("int32"), axis=0
        )

    products = len(left) * len(right)
    x = ops.reshape(_multiply_both_axes(left, right, x), (products, -1, channels))
    kernel = _multiply_both_axes(rows.form.kernel, columns.form.kernel, kernel)
    y = ops.matmul(x, ops.reshape(kernel, (products, channels, filters)))
    y = _multiply_both_axes(rows.form.output.T, columns.form.output.T, y)

    tile = (rows.form.output.shape[1], columns.form.output.shape[1])
    y = ops.reshape(y, (*tile, rows.tiles, columns.tiles, -1, filters))
    y = ops.transpose(y, (4, 2, 0, 3, 1, 5))
    y = ops.reshape(y, (-1, rows.tiles * tile[0], columns.tiles * tile[1], filters))
    return y[:, : rows.outputs, : columns.outputs]


def _multiply_both_axes(first: np.ndarray, second: np.ndarray, x: Tensor) -> Tensor:
    """Apply two matrices to the two leading axes of `x`, and flatten the remaining axes."""
    left, right = (ops.cast(ops.convert_to_tensor(m), x.dtype) for m in (first, second))
    x = ops.matmul(left, ops.reshape(x, (first.shape[1], -1)))
    return ops.matmul(right, ops.reshape(x, (len(first), second.shape[1], -1)))
