"""Convolution and pooling on NumPy, one tap of the window at a time. `cuda_kernels.convolution` has the geometry."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from cuda_kernels.convolution import Convolution, Pair, Windows
from cuda_kernels.cpu.blocks import HostArray
from cuda_kernels.cpu.einsum import einsum
from cuda_kernels.dtypes import DType, wide

Region = tuple[Any, slice, slice]


def _taps_along(length: int, count: int, *geometry: int) -> Iterator[tuple[int, slice, slice]]:
    window, stride, padding, dilation = geometry
    for tap in range(window):
        offset = tap * dilation - padding
        first, last = max(0, -(offset // stride)), min(count - 1, (length - 1 - offset) // stride)
        if first <= last:
            yield tap, slice(first, last + 1), slice(first * stride + offset, last * stride + offset + 1, stride)


def _taps(windows: Windows, image: tuple[int, ...], counts: tuple[int, ...]) -> Iterator[tuple[Pair, Region, Region]]:
    """Each tap, the windows in which it lies inside the image, and what it reads there."""
    for down, across in product(*map(_taps_along, image[-2:], counts[-2:], *windows)):
        yield (down[0], across[0]), (..., down[1], across[1]), (..., down[2], across[2])


def unfold(x: HostArray, windows: Windows, size: Pair) -> HostArray:
    columns = np.zeros((*x.shape[1:3], *windows.window, len(x), *size), x.dtype)
    x = x.transpose(1, 2, 0, 3, 4)
    for (i, j), some, read in _taps(windows, x.shape, size):
        columns[:, :, i, j][some] = x[read]
    return columns


def fold(columns: HostArray, windows: Windows, size: Pair, dtype: DType) -> HostArray:
    x = np.zeros((*columns.shape[:2], columns.shape[4], *size), columns.dtype)
    for (i, j), some, read in _taps(windows, size, columns.shape):
        x[read] += columns[:, :, i, j][some]
    return x.transpose(2, 0, 1, 3, 4).astype(dtype, copy=False)


def _positions(shape: tuple[int, ...]) -> HostArray:
    return np.arange(shape[-2] * shape[-1], dtype=np.int32).reshape(shape[-2:])


def max_pool(x: HostArray, *, size: Pair, **geometry: Pair) -> tuple[HostArray, HostArray]:
    """x[..., h, w] -> the maxima [..., *size] of the windows, and their int32 positions row * w + column.

    Takes window, stride, padding and dilation. Ties go to the first element, and NaN is largest. `size` may count a
    last window that hangs over the padding, as torch's ceil_mode does.
    """
    values, positions = x.astype(wide(x.dtype), copy=False), _positions(x.shape)
    y = np.full((*x.shape[:-2], *size), -np.inf, values.dtype)
    found = np.full(y.shape, -1, np.int32)
    for _, some, read in _taps(Windows(**geometry), x.shape, size):
        wins = (values[read] > y[some]) | np.isnan(values[read]) | (found[some] < 0)
        found[some] = np.where(wins, positions[read], found[some])
        np.maximum(y[some], values[read], out=y[some])
    return y.astype(x.dtype, copy=False), found


def max_pool_backward(grad: HostArray, found: HostArray, *, size: Pair, **geometry: Pair) -> HostArray:
    """The gradient of x[..., *size], from the positions that `max_pool` found."""
    dx, positions = np.zeros((*grad.shape[:-2], *size), wide(grad.dtype)), _positions(size)
    values = grad.astype(dx.dtype, copy=False)
    for _, some, read in _taps(Windows(**geometry), size, grad.shape):
        dx[read] += np.where(found[some] == positions[read], values[some], 0)
    return dx.astype(grad.dtype, copy=False)


def _divisors(windows: Windows, image: tuple[int, ...], counts: tuple[int, ...], padded: bool, divisor: int) -> Any:
    lengths = []
    for length, count, window, stride, padding, _ in zip(image[-2:], counts[-2:], *windows, strict=True):
        starts, margin = np.arange(count) * stride - padding, padding * padded
        lengths.append(np.minimum(starts + window, length + margin) - np.maximum(starts, -margin))
    return divisor or np.outer(*lengths).astype(np.float32)


def avg_pool(x: HostArray, *, size: Pair, count_include_pad: bool, divisor: int, **geometry: Pair) -> HostArray:
    """x[..., h, w] -> [..., *size], with window, stride and padding as in `max_pool`.

    Each sum is divided by `divisor`, or if that is 0 by the window's elements inside the image, or the padded image.
    """
    windows, y = Windows(**geometry, dilation=(1, 1)), np.zeros((*x.shape[:-2], *size), wide(x.dtype))
    values = x.astype(y.dtype, copy=False)
    for _, some, read in _taps(windows, x.shape, size):
        y[some] += values[read]
    y /= _divisors(windows, x.shape, size, count_include_pad, divisor)
    return y.astype(x.dtype, copy=False)


def avg_pool_backward(
    grad: HostArray, *, size: Pair, count_include_pad: bool, divisor: int, **geometry: Pair
) -> HostArray:
    """The gradient of x[..., *size]."""
    windows, dx = Windows(**geometry, dilation=(1, 1)), np.zeros((*grad.shape[:-2], *size), wide(grad.dtype))
    shares = grad.astype(dx.dtype, copy=False) / _divisors(windows, size, grad.shape, count_include_pad, divisor)
    for _, some, read in _taps(windows, size, grad.shape):
        dx[read] += shares[some]
    return dx.astype(grad.dtype, copy=False)


KERNELS = {
    **Convolution(np.empty, einsum, unfold, fold).kernels(),
    "max_pool": max_pool,
    "max_pool_backward": max_pool_backward,
    "avg_pool": avg_pool,
    "avg_pool_backward": avg_pool_backward,
}
