"""Convolution as matrix products of unfolded windows, a tile at a time. Each backend supplies the parts.

An image x[b, g, c, h, w] and a weight[g, o, c, i, j] give y[b, g, o, y, x], in g groups. Along each axis, tap i of
window y reads position y * stride - padding + i * dilation, and zero outside the image. `size` is the last two
lengths of a kernel's result. Operands share a float dtype.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple

from cuda_kernels.dtypes import DType, wide
from cuda_kernels.launch import Array

TILE_ELEMENTS = 1 << 23  # of a tile's windows and its part of y together, unless one row has more

Pair = tuple[int, int]


class Windows(NamedTuple):
    """`padding` comes before the first element. It is negative where a tile starts further in."""

    window: Pair
    stride: Pair
    padding: Pair
    dilation: Pair

    def shifted(self, rows: int) -> "Windows":
        return self._replace(padding=(self.padding[0] + rows, self.padding[1]))


def _tiles(samples: int, rows: int, row_elements: int) -> Iterator[tuple[slice, slice]]:
    """Some whole samples at a time, or some rows of one."""
    most = max(1, TILE_ELEMENTS // row_elements)
    together = max(1, most // rows)
    for sample in range(0, samples, together):
        for row in range(0, rows, most):
            yield slice(sample, sample + together), slice(row, min(row + most, rows))


def _by_channel(image: Array) -> Array:
    return image.transpose(1, 2, 0, 3, 4)


@dataclass(frozen=True)
class Convolution:
    empty: Callable[[tuple[int, ...], DType], Array]
    einsum: Callable[..., Array]
    unfold: Callable[[Array, Windows, Pair], Array]  # x[b, g, c, h, w] -> [g, c, i, j, b, y, x]
    fold: Callable[[Array, Windows, Pair, DType], Array]  # its adjoint

    def conv(self, x: Array, weight: Array, *, size: Pair, **geometry: Pair) -> Array:
        """torch's conv2d with stride, padding and dilation, and the gradient of `conv_transpose`'s input."""
        shape = (len(x), *weight.shape[:2], *size)
        if not (x.size and weight.size):
            return self._zeros(shape, x.dtype)
        y = self.empty(shape, x.dtype)
        for part, unfolded in self._unfolded(y, x, Windows(weight.shape[3:], **geometry)):
            part[...] = self.einsum(weight, unfolded(), subscripts="gocij,gcijbyx->gobyx", dtype=x.dtype)
        return y

    def conv_transpose(self, y: Array, weight: Array, *, size: Pair, **geometry: Pair) -> Array:
        """The gradient of `conv`'s x: torch's conv_transpose2d, with the output padding that gives `size`."""
        groups, outputs, channels, *window = weight.shape
        shape = (len(y), groups, channels, *size)
        if not (y.size and weight.size):
            return self._zeros(shape, y.dtype)
        x, windows = self.empty(shape, y.dtype), Windows(weight.shape[3:], **geometry)
        extent, stride, padding, dilation = (pair[0] for pair in windows)
        row_elements = groups * ((channels * prod(window) + outputs) * y.shape[4] // stride + channels * size[1])
        for samples, rows in _tiles(len(y), size[0], row_elements):
            # Tiles of x share the windows along their edges, so each element is added up once, in the wide type.
            first = max(0, -((dilation * (extent - 1) - padding - rows.start) // stride))
            part = _by_channel(y[samples, :, :, first : (rows.stop - 1 + padding) // stride + 1])
            x[samples, :, :, rows] = self.fold(
                self.einsum(weight, part, subscripts="gocij,gobyx->gcijbyx", dtype=wide(y.dtype)),
                windows.shifted(rows.start - first * stride),
                (rows.stop - rows.start, size[1]),
                y.dtype,
            )
        return x

    def conv_weight_backward(self, y: Array, x: Array, *, size: Pair, **geometry: Pair) -> Array:
        """The gradient of `conv`'s weight, in the wide type, where y is the gradient of its result."""
        total = self._zeros((*y.shape[1:3], x.shape[2], *size), wide(x.dtype))
        for part, unfolded in self._unfolded(y, x, Windows(size, **geometry)) if x.size and y.size else ():
            total += self.einsum(part, unfolded(), subscripts="gobyx,gcijbyx->gocij", dtype=total.dtype)
        return total

    def kernels(self) -> dict[str, Callable[..., Any]]:
        return {kernel.__name__: kernel for kernel in (self.conv, self.conv_transpose, self.conv_weight_backward)}

    def _unfolded(self, y: Array, x: Array, windows: Windows) -> Iterator[tuple[Array, Callable[[], Array]]]:
        """Each tile of y, and what makes its windows: no name holds those, so one tile's are freed before the next."""
        samples, groups, outputs, height, width = y.shape
        for some, rows in _tiles(samples, height, groups * (x.shape[2] * prod(windows.window) + outputs) * width):
            top = rows.start * windows.stride[0] - windows.padding[0]
            bottom = top + (rows.stop - rows.start - 1) * windows.stride[0]
            bottom += (windows.window[0] - 1) * windows.dilation[0] + 1
            read = x[some, :, :, max(top, 0) : max(bottom, 0)]
            within = windows.shifted(max(-top, 0) - windows.padding[0])
            yield _by_channel(y[some, :, :, rows]), partial(self.unfold, read, within, (rows.stop - rows.start, width))

    def _zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        result = self.empty(shape, dtype)
        result.reshape(-1).view("u1")[...] = 0
        return result
