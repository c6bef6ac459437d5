"""Boxes: the rectangular pieces of an array that `pack` and `unpack` move."""

from functools import lru_cache
from math import prod
from typing import TypeAlias

Shape: TypeAlias = tuple[int, ...]
Box: TypeAlias = tuple[tuple[int, int], ...]  # (start, stop) on each axis
Boxes: TypeAlias = tuple[Box, ...]

CACHED_LAYOUTS = 4096


def box_shape(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def row_major_strides(shape: Shape, itemsize: int = 1) -> Shape:
    return tuple(itemsize * prod(shape[axis + 1 :]) for axis in range(len(shape)))


@lru_cache(CACHED_LAYOUTS)
def packed_size(shape: Shape, boxes: Boxes) -> int:
    """How many elements the boxes hold. A box that leaves the array is refused, since a kernel would follow it."""
    for box in boxes:
        if len(box) != len(shape) or not all(0 <= a <= b <= size for (a, b), size in zip(box, shape, strict=True)):
            raise ValueError(f"The box {box} does not lie in an array of shape {shape}.")
    return sum(prod(box_shape(box)) for box in boxes)


def check_tiling(shape: Shape, boxes: Boxes, count: int) -> None:
    if not packed_size(shape, boxes) == count == prod(shape):
        raise ValueError(f"Boxes of {packed_size(shape, boxes)} elements cannot unpack {count} into shape {shape}.")


@lru_cache(CACHED_LAYOUTS)
def packed_range(shape: Shape, boxes: Boxes) -> slice | None:
    """The slice of the flattened array that equals the packed boxes, if there is one."""
    strides = row_major_strides(shape)
    size = packed_size(shape, boxes)
    end = None
    for box in boxes:
        if count := prod(box_shape(box)):
            first = sum(start * stride for (start, _), stride in zip(box, strides, strict=True))
            last = sum((stop - 1) * stride for (_, stop), stride in zip(box, strides, strict=True))
            if last - first + 1 != count or end not in (None, first):
                return None
            end = last + 1
    return slice(0, 0) if end is None else slice(end - size, end)
