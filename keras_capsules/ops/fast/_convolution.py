"""A 2-D convolution as constant transforms around one batched matrix product."""

import functools
import math

import numpy as np
from keras import ops

from keras_capsules._backend import Tensor
from keras_capsules.ops._windows import margins, output_size
from keras_capsules.ops.fast._bilinear import Axis, strided_correlation

_MAX_TILE = 8

# What moving one transformed value costs on a CPU, in multiply-adds of a large matrix product.
_INPUT_COST = 150
_OUTPUT_COST = 80
_KERNEL_COST = 60


@functools.cache
def _plan(size: int, taps: int, stride: int, padding: str) -> Axis:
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
    return [_plan(*axis, padding) for axis in zip(grid, taps, strides, strict=True)]


def break_even_batch(
    grid: tuple[int, ...], kernel_shape: tuple[int, ...], strides: tuple[int, ...], padding: str
) -> float:
    """The batch size from which the transform beats the direct form on a CPU; may be infinite."""
    *taps, inputs, filters = kernel_shape
    axes = plan_axes(grid, tuple(taps), strides, padding)
    products = math.prod(len(axis.form.input) for axis in axes)
    direct = math.prod(axis.outputs for axis in axes) * math.prod(kernel_shape)
    each = inputs * filters + _INPUT_COST * inputs + _OUTPUT_COST * filters
    saved = 0.8 * direct - products * math.prod(axis.tiles for axis in axes) * each
    return products * inputs * filters * _KERNEL_COST / saved if saved > 0 else math.inf


def transform_conv(x: Tensor, kernel: Tensor, strides: tuple[int, ...], padding: str) -> Tensor:
    """The same function as `ops.conv` on `(batch, height, width, channels)`."""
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
        places = rows.reads[:, None, :, None] * width + columns.reads[None, :, None, :]
        x = ops.take(ops.reshape(x, (height * width, -1)), places.ravel().astype("int32"), axis=0)

    products = len(left) * len(right)
    x = ops.reshape(_both_axes(left, right, x), (products, -1, channels))
    kernel = _both_axes(rows.form.kernel, columns.form.kernel, kernel)
    y = ops.matmul(x, ops.reshape(kernel, (products, channels, filters)))
    y = _both_axes(rows.form.output.T, columns.form.output.T, y)

    tile = (rows.form.output.shape[1], columns.form.output.shape[1])
    y = ops.reshape(y, (*tile, rows.tiles, columns.tiles, -1, filters))
    y = ops.transpose(y, (4, 2, 0, 3, 1, 5))
    y = ops.reshape(y, (-1, rows.tiles * tile[0], columns.tiles * tile[1], filters))
    return y[:, : rows.outputs, : columns.outputs]


def _both_axes(first: np.ndarray, second: np.ndarray, x: Tensor) -> Tensor:
    """Apply two matrices to the two leading axes of `x`, and flatten the remaining axes."""
    left, right = (ops.cast(ops.convert_to_tensor(m), x.dtype) for m in (first, second))
    x = ops.matmul(left, ops.reshape(x, (first.shape[1], -1)))
    return ops.matmul(right, ops.reshape(x, (len(first), second.shape[1], -1)))
