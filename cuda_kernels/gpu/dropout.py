"""Dropout whose mask depends on global indices, not on the layout. The mask is never stored."""

from functools import lru_cache

import numpy as np

from cuda_kernels import launch
from cuda_kernels.cpu.random import Spans, drop_threshold
from cuda_kernels.dtypes import DType, wide
from cuda_kernels.gpu.elementwise import dense
from cuda_kernels.gpu.walk import THREADS, Walk, row_lanes, unroll_for
from cuda_kernels.launch import Array


@lru_cache(maxsize=1024)
def _plan(dtype: DType, spans: Spans) -> tuple[launch.Kernel, int, int, Array]:
    walk = Walk.over(tuple(count for _, count, _ in spans), [tuple(stride for _, _, stride in spans)])
    lanes = row_lanes(walk.sizes[-1], dtype) if walk.strides[0][-1] == 1 else 1
    walk, unroll = walk.in_vectors(lanes), unroll_for(lanes * dtype.itemsize)
    kernel = launch.kernel("dropout.cu", "dropout", dtype, len(walk.sizes), lanes, unroll)
    return kernel, walk.blocks(unroll), sum(start * stride for start, _, stride in spans), walk.argument()


def dropout(x: Array, seed: Array, *, rate: float, salt: int, spans: Spans) -> Array:
    y = launch.empty(x.shape, x.dtype)
    kernel, blocks, origin, walk = _plan(x.dtype, spans)
    scalars = np.uint64(salt % 2**64), np.uint32(drop_threshold(rate)), wide(x.dtype).type(1 / (1 - rate)), origin
    kernel(blocks, THREADS, y, dense(x), dense(seed), *scalars, walk)
    return y


KERNELS = {"dropout": dropout}
