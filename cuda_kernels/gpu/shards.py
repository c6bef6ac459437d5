"""Packing, unpacking and reducing shards. The NumPy twins in `cpu.shards` describe each kernel."""

from collections.abc import Iterator
from functools import lru_cache
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from cuda_kernels import launch
from cuda_kernels.boxes import (
    CACHED_LAYOUTS,
    Boxes,
    Shape,
    box_shape,
    check_tiling,
    packed_range,
    packed_size,
    row_major_strides,
)
from cuda_kernels.dtypes import accumulator
from cuda_kernels.gpu.pieces import THREADS, Table, capacity_for, tables
from cuda_kernels.launch import VECTOR_BYTES, Array, Kernel, ceil_div

_COPY_UNROLL = 4
_SHORTEST_VECTOR_RUN = 64  # bytes; shorter runs would be mostly ragged ends
_NARROW_INDEX_LIMIT = 2**32  # 64-bit division is much slower
_LARGEST_GROUP = 4
_OPERATIONS = {"sum": "Sum", "max": "Max", "min": "Min"}


class _Axis(NamedTuple):
    extent: int
    strides: tuple[int, int]


class _Piece(NamedTuple):
    """A grid of contiguous runs, in bytes. Pairs hold the destination's figure, then the source's."""

    offsets: tuple[int, int]
    run: int
    axes: list[_Axis]  # innermost first


def _pieces(strides: Shape, itemsize: int, boxes: Boxes, packing: bool) -> Iterator[_Piece]:
    def pair(packed: int, strided: int) -> tuple[int, int]:
        return (packed, strided) if packing else (strided, packed)

    packed_offset = 0
    for box in boxes:
        shape = box_shape(box)
        if 0 in shape:
            continue
        axes = [_Axis(itemsize, (1, 1))]  # an element's bytes, which grow into the run as axes merge
        for extent, packed, strided in zip(
            shape[::-1], row_major_strides(shape, itemsize)[::-1], strides[::-1], strict=True
        ):
            inner = axes[-1]
            if pair(packed, strided) == tuple(inner.extent * stride for stride in inner.strides):
                axes[-1] = _Axis(inner.extent * extent, inner.strides)
            elif extent > 1:
                axes.append(_Axis(extent, pair(packed, strided)))
        offset = sum(start * stride for (start, _), stride in zip(box, strides, strict=True))
        yield _Piece(pair(packed_offset, offset), axes[0].extent, axes[1:])
        packed_offset += itemsize * prod(shape)


@lru_cache(CACHED_LAYOUTS)
def _copy_launches(
    strides: Shape, itemsize: int, boxes: Boxes, packing: bool, alignment: int
) -> list[tuple[Kernel, Table]]:
    pieces = list(_pieces(strides, itemsize, boxes, packing))
    if not pieces:
        return []
    unit = alignment
    for piece in pieces:
        unit = gcd(unit, piece.run, *piece.offsets, *(stride for axis in piece.axes for stride in axis.strides))
    per_chunk = VECTOR_BYTES // unit if max(piece.run for piece in pieces) >= _SHORTEST_VECTOR_RUN else 1
    most_axes = max(len(piece.axes) for piece in pieces)
    blocks, fields = [], []
    for (to, source), run, axes in pieces:
        chunks_per_run = ceil_div(run // unit + per_chunk - 1, per_chunk)  # enough wherever the run starts
        chunks = chunks_per_run * prod(axis.extent for axis in axes)
        row = [to // unit, source // unit, run // unit, chunks_per_run, chunks, len(axes)]
        for extent, (to_stride, source_stride) in axes:
            row += [extent, to_stride // unit, source_stride // unit]
        fields.append(row + [0, 0, 0] * (most_axes - len(axes)))
        blocks.append(ceil_div(chunks, THREADS * _COPY_UNROLL))
    index = "uint32" if max(blocks) * THREADS * _COPY_UNROLL < _NARROW_INDEX_LIMIT else "uint64"
    template = f"Word<{unit}>", per_chunk, _COPY_UNROLL, index
    return [
        (launch.kernel("shards.cu", "copy_pieces", *template, table.capacity), table)
        for table in tables(blocks, fields)
    ]


def _copy_boxes(destination: Array, source: Array, boxes: Boxes, packing: bool) -> Array:
    alignment = gcd(VECTOR_BYTES, launch.address(destination), launch.address(source))
    strides = source.strides if packing else destination.strides
    for kernel, table in _copy_launches(strides, source.itemsize, boxes, packing, alignment):
        kernel(table.blocks, THREADS, table.argument, destination, source)
    return destination


def pack(x: Array, *, boxes: Boxes) -> Array:
    if x.flags.c_contiguous and (packed := packed_range(x.shape, boxes)):
        return x.reshape(-1)[packed]
    return _copy_boxes(launch.empty(packed_size(x.shape, boxes), x.dtype), x, boxes, packing=True)


def unpack(flat: Array, *, boxes: Boxes, shape: Shape) -> Array:
    check_tiling(shape, boxes, flat.size)
    if packed_range(shape, boxes):
        return flat.reshape(shape)
    return _copy_boxes(launch.empty(shape, flat.dtype), launch.contiguous(flat), boxes, packing=False)


def combine(*shards: Array, how: str) -> Array:
    shape, dtype = shards[0].shape, shards[0].dtype
    if any(shard.shape != shape or shard.dtype != dtype for shard in shards):
        raise ValueError("combine takes shards of one shape and dtype.")
    dense = [launch.contiguous(shard) for shard in shards]
    addresses = [launch.address(shard) for shard in dense]
    table = np.zeros(capacity_for(len(dense)), np.int64)
    table[: len(dense)] = addresses
    group = next(size for size in range(_LARGEST_GROUP, 0, -1) if len(dense) % size == 0)
    aligned = gcd(VECTOR_BYTES, *addresses) == VECTOR_BYTES
    result = launch.empty(shape, dtype)
    template = dtype, accumulator(dtype, dtype), _OPERATIONS[how], group, len(table)
    blocks = ceil_div(result.nbytes, THREADS * VECTOR_BYTES)
    launch.kernel("shards.cu", "combine", *template)(
        blocks, THREADS, result, launch.by_value(table), np.int32(len(dense)), result.size, aligned
    )
    return result


def accumulate(total: Array, x: Array) -> None:
    if total.shape != x.shape or not total.flags.c_contiguous:
        raise ValueError(f"accumulate needs a contiguous total of shape {x.shape}.")
    blocks = ceil_div(launch.address(total) % VECTOR_BYTES + total.nbytes, THREADS * VECTOR_BYTES)
    kernel = launch.kernel("shards.cu", "accumulate", total.dtype, x.dtype, accumulator(total.dtype, total.dtype))
    kernel(blocks, THREADS, total, launch.contiguous(x), total.size)


KERNELS = {"pack": pack, "unpack": unpack, "combine": combine, "accumulate": accumulate}
