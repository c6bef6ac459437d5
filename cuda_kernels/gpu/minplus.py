"""Batched min-plus matrix products. The NumPy twin in `cpu.minplus` describes the kernel."""

from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np

from cuda_kernels import launch
from cuda_kernels.boxes import CACHED_LAYOUTS, Shape
from cuda_kernels.dtypes import FLOAT64, DType
from cuda_kernels.launch import Array, Kernel, ceil_div

_THREADS = 128
_NARROW_INDEX_LIMIT = 2**31  # 64-bit offsets take twice the registers
_TILE_SIDES = (1, 4, 8)
_LOAD_COST = 4  # in instructions; a step takes two
_BUSY_THREADS = 512  # per multiprocessor; with fewer, it waits for memory


def _tile(rows: int, columns: int, batch: int, dtype: DType, multiprocessors: int) -> tuple[int, int]:
    """The results per thread. Large tiles load less, but stick out further and may leave the device idle."""

    def cost(tile: tuple[int, int]) -> int:
        threads = ceil_div(rows, tile[0]) * ceil_div(columns, tile[1]) * batch
        return max(threads, _BUSY_THREADS * multiprocessors) * (2 * tile[0] * tile[1] + _LOAD_COST * sum(tile))

    sides = [side for side in _TILE_SIDES if dtype != FLOAT64 or side <= 4]  # float64 takes twice the registers
    return min(product(sides, sides), key=cost)


@lru_cache(CACHED_LAYOUTS)
def _plan(
    sizes: Shape, a_strides: Shape, b_strides: Shape, dtype: DType, multiprocessors: int
) -> tuple[Kernel, int, tuple[Any, ...]]:
    rows, columns, depth, batch = sizes
    tile = _tile(rows, columns, batch, dtype, multiprocessors)
    lanes = batch if batch < 256 else 32
    threads = ceil_div(rows, tile[0]) * ceil_div(columns, tile[1]) * ceil_div(batch, lanes) * lanes
    strides = np.array([a_strides, b_strides]) // dtype.itemsize
    reach = (abs(strides) * [(rows, depth, batch), (depth, columns, batch)]).sum(axis=1).max()
    largest = max(reach, rows * columns * batch, threads + _THREADS)
    index = np.dtype(np.int32 if largest < _NARROW_INDEX_LIMIT else np.int64)
    arguments = *(launch.by_value(each, index) for each in strides), *map(index.type, (*sizes, lanes))
    kernel = launch.kernel("minplus.cu", "min_plus", dtype, index, *tile, _THREADS)
    return kernel, ceil_div(threads, _THREADS), arguments


def min_plus(a: Array, b: Array) -> Array:
    (rows, depth, batch), columns = a.shape, b.shape[1]
    if (b.shape[0], b.shape[2]) != (depth, batch):
        raise ValueError(f"min_plus cannot multiply the shapes {a.shape} and {b.shape}.")
    if a.dtype != b.dtype:
        a, b = a.astype(FLOAT64, copy=False), b.astype(FLOAT64, copy=False)
    c = launch.empty((rows, columns, batch), a.dtype)
    if c.size:
        sizes = rows, columns, depth, batch
        kernel, blocks, arguments = _plan(sizes, a.strides, b.strides, a.dtype, launch.runtime().multiprocessors())
        kernel(blocks, _THREADS, c, a, b, *arguments)
    return c


KERNELS = {"min_plus": min_plus}
