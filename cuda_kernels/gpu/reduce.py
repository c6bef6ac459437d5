"""Sums, maxima and minima over any axes, in a fixed order: equal inputs give equal bits."""

from collections.abc import Callable
from functools import cache, lru_cache
from itertools import groupby
from math import prod
from typing import Any

import numpy as np

from cuda_kernels import launch
from cuda_kernels.dtypes import DType, accumulator, identity
from cuda_kernels.gpu.elementwise import dense, elementwise
from cuda_kernels.gpu.rows import next_power_of_two
from cuda_kernels.gpu.walk import row_lanes
from cuda_kernels.launch import Array, Extent, ceil_div

THREADS = 256  # as in reduce.cu
UNROLL = 4
MAX_ACROSS = 8  # vectors: one 128-byte line
THREADS_PER_MULTIPROCESSOR = 1024
LOADS_WORTH_SPLITTING = 32  # for each thread; fewer take less time than a second launch


@cache
def _constant(value: float) -> Callable[[Any], float]:
    return lambda _: value


@lru_cache(maxsize=1024)
def _passes(shape: Extent, axes: tuple[int, ...]) -> list[tuple[int, int, int]]:
    """(outer, depth, inner) for each run of neighbouring reduced axes, innermost first."""
    longer = [axis for axis, size in enumerate(shape) if size != 1]
    passes, outer, inner = [], prod(shape), 1
    for reduced, run in groupby(reversed(longer), axes.__contains__):
        size = prod(shape[axis] for axis in run)
        outer //= size
        if reduced:
            passes.append((outer, size, inner))
        else:
            inner *= size
    return passes or [(1, 1, inner)]


@lru_cache(maxsize=1024)
def _geometry(outer: int, depth: int, inner: int, dtype: DType, multiprocessors: int) -> tuple[int, int, int, Any]:
    """The blocks, the lanes, the parts into which the depth is split, and the kernel's arguments for all that."""
    fold = inner == 1
    lanes = row_lanes(depth if fold else inner, dtype)
    depth, breadth = (depth // lanes, 1) if fold else (depth, inner // lanes)
    across = min(MAX_ACROSS, next_power_of_two(breadth))
    down = min(THREADS // across, next_power_of_two(ceil_div(depth, UNROLL)))
    threads = outer * ceil_div(breadth, across) * across * down
    splits = 1
    if depth > down * LOADS_WORTH_SPLITTING:
        splits = max(1, min(multiprocessors * THREADS_PER_MULTIPROCESSOR // threads, depth // (down * UNROLL)))
    arguments = outer, depth, breadth, splits, np.int32(across), np.int32(down), fold
    return ceil_div(threads * splits, THREADS), lanes, splits, arguments


def _reduce_middle(x: Array, outer: int, depth: int, inner: int, how: str, total: DType, dtype: DType) -> Array:
    blocks, lanes, splits, arguments = _geometry(outer, depth, inner, x.dtype, launch.runtime().multiprocessors())
    result = launch.empty(outer * splits * inner, dtype if splits == 1 else total)
    kernel = launch.kernel("reduce.cu", "reduce", result.dtype, x.dtype, total, how.capitalize(), lanes, UNROLL)
    kernel(blocks, THREADS, result, x, *arguments, total.type(identity(how, total)))
    return result if splits == 1 else _reduce_middle(result, outer, splits, inner, how, total, dtype)


def reduce(x: Array, *, how: str, axes: tuple[int, ...], dtype: DType) -> Array:
    shape = tuple([1 if axis in axes else size for axis, size in enumerate(x.shape)])
    if not x.size:
        return elementwise(formula=_constant(identity(how, dtype)), dtypes=(dtype,), shape=shape)[0]
    total = accumulator(x.dtype, dtype)
    *earlier, last = _passes(x.shape, tuple(axes))
    x = dense(x)
    for sizes in earlier:
        x = _reduce_middle(x, *sizes, how, total, total)
    return _reduce_middle(x, *last, how, total, dtype).reshape(shape)


KERNELS = {"reduce": reduce}
