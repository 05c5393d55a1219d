"""Filters and poses that rotate with the image (Cohen and Welling, 2016; Weiler et al., 2018).

With N orientations θ_k = 2πk / N, counted anticlockwise as the image is shown:

    filters:   ψ_k = Σ_f w_f B_f(r, φ - θ_k),   B = a Gaussian ring, times cos mφ or sin mφ
    features:  y[k] = Σ_l x[l] ⋆ ψ_k^(l - k mod N)
    votes:     û = R(θ_k) W u,   R = 2 by 2 rotations by m θ_k along the diagonal
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from keras import ops

from keras_capsules._backend import Tensor
from keras_capsules.ops._squash import length, upcast

_RING_WIDTH = 0.6  # in pixels
_HIGHEST_FREQUENCY = 3
# The m of each pair of numbers in a pose, repeated in a longer one. The first pair is the angle.
_POSE_FREQUENCIES = (1, 0, 2, 0, 1, 3, 0, 2)


@dataclass(frozen=True)
class Rotations:
    """The rotations by θ_k. With `mirror`, they all follow again, each after a reflection."""

    orientations: int
    mirror: bool = False

    def __len__(self) -> int:
        return self.orientations * (2 if self.mirror else 1)

    def _steps_and_signs(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each rotation's k, and its sign, which is -1 for a reflection."""
        mirrored, steps = np.divmod(np.arange(len(self)), self.orientations)
        return steps, 1 - 2 * mirrored

    def relative(self) -> np.ndarray:
        """Return rotation l as seen from rotation k, `(k, l)`. Unmirrored, it is l - k mod N."""
        steps, signs = self._steps_and_signs()
        relative = signs[:, None] * (steps - steps[:, None]) % self.orientations
        return np.asarray(relative + self.orientations * (signs[:, None] != signs), "int32")

    def basis(self, height: int, width: int) -> np.ndarray:
        """Return the functions B, of unit norm, as `(rotations, height, width, functions)`.

        One more than an odd size gives the same functions, about a point between the pixels.
        """
        steps, signs = (part[:, None, None] for part in self._steps_and_signs())
        down, right = np.meshgrid(
            *(np.arange(n) - (n - 1) / 2 for n in (height, width)), indexing="ij"
        )
        radius = np.hypot(down, right)
        angle = signs * (np.arctan2(-down, right) - 2 * np.pi * steps / self.orientations)
        functions = []
        for ring in range((height + 1) // 2):
            bump = np.exp(-0.5 * ((radius - ring) / _RING_WIDTH) ** 2)
            bump = bump * (radius > 0) if ring else bump  # the centre has no angle
            functions.append(bump * np.ones_like(angle))
            for m in range(1, min(ring + 1, _HIGHEST_FREQUENCY) + 1 if ring else 0):
                functions += [bump * np.cos(m * angle), bump * np.sin(m * angle)]
        stack = np.stack(functions, axis=-1)
        norms = np.sqrt(np.square(stack).sum(axis=(1, 2)).mean(axis=0))
        return np.asarray(stack / norms, "float32")

    def pose_matrices(self, dim: int) -> np.ndarray:
        """Return R as `(rotations, dim, dim)`. Poses are rows, so `pose @ R` is rotated."""
        steps, signs = self._steps_and_signs()
        matrices = np.tile(np.eye(dim, dtype="float32"), (len(self), 1, 1))
        for pair, m in enumerate(np.resize(_POSE_FREQUENCIES, dim // 2)):
            if m:
                angle = 2 * np.pi * m * steps / self.orientations
                block = [[np.cos(angle), np.sin(angle)], signs * [-np.sin(angle), np.cos(angle)]]
                rows = slice(2 * pair, 2 * pair + 2)
                matrices[:, rows, rows] = np.moveaxis(np.array(block), 2, 0)
        return matrices


def rotated_filters(weights: Tensor, rotations: Rotations, size: Sequence[int]) -> Tensor:
    """Return all ψ_k as one ordinary kernel, `(*size, inputs · channels, rotations · filters)`.

    `weights` are `(functions, inputs, channels, filters)`. An image has one input, and features
    have one for each rotation.
    """
    functions, inputs, channels, filters = weights.shape
    count = len(rotations)
    basis = np.moveaxis(rotations.basis(*size), 0, 2).reshape(-1, functions)
    # A product of two plain matrices, as TFLite's converter makes no constant of a batched one.
    rotated = ops.matmul(ops.cast(basis, weights.dtype), ops.reshape(weights, (functions, -1)))
    rotated = ops.reshape(rotated, (-1, count * inputs, channels * filters))
    relative = rotations.relative() if inputs > 1 else np.zeros((count, 1), "int32")
    order = (relative + inputs * np.arange(count, dtype="int32")[:, None]).T.ravel()
    kernel = ops.reshape(ops.take(rotated, order, axis=1), (-1, count, channels, filters))
    return ops.reshape(ops.swapaxes(kernel, 1, 2), (*size, inputs * channels, count * filters))


def downsample_by_half(maps: Tensor) -> Tensor:
    """Average `(batch, height, width, channels)` down to half of each side, rounded up.

    An even side is averaged in twos, and an odd one in threes about every other pixel. Either way
    the new grid has the old one's centre, without which a quarter turn would not be exact.
    """
    odd = [side % 2 for side in maps.shape[1:3]]
    if any(odd):
        maps = ops.pad(maps, [(0, 0), *((n, n) for n in odd), (0, 0)])
    return ops.average_pool(maps, tuple(2 + n for n in odd), 2, "valid", "channels_last")


def pose_angles(poses: Tensor) -> tuple[Tensor, Tensor]:
    """Return the angle of each pose from `layers.EquivariantCapsule`, and how certain it is.

    The pose's first two numbers are a vector that rotates with the image. Its direction is the
    angle, and its share of the pose's length is the certainty. An object that looks the same
    after half a turn has a certainty of 0.

    Args:
        poses: `(..., dim)`.

    Returns:
        Degrees from 0 to 360, anticlockwise, and certainties from 0 to 1. Both are `(...)`.
    """
    poses = upcast(poses)
    degrees = ops.arctan2(poses[..., 1], poses[..., 0]) * (180 / math.pi)
    shares = poses[..., :2] / length(poses)[..., None]  # a pose that has vanished gives 0
    return ops.where(degrees < 0, degrees + 360, degrees), length(shares)
