"""Slices, concatenation and table look-ups, with their gradients."""

import math

import numpy as np

from cuda_kernels import launch
from cuda_kernels.cpu.indexing import slice_view
from cuda_kernels.dtypes import INT64, DType, wide
from cuda_kernels.gpu.elementwise import copy_into, dense
from cuda_kernels.gpu.walk import THREADS, row_lanes, unroll_for
from cuda_kernels.launch import Array, ceil_div

MERGE_WAYS = 16
SORT_THREADS = 64  # small blocks spread a few thousand keys over all the multiprocessors
CHUNK = 32


def slice_backward(grad: Array, *, axis: int, start: int, step: int, size: int) -> Array:
    result = launch.array_module().zeros((*grad.shape[:axis], size, *grad.shape[axis + 1 :]), grad.dtype)
    copy_into(slice_view(result, axis=axis, start=start, step=step, length=grad.shape[axis]), grad)
    return result


def concatenate(*xs: Array, axis: int) -> Array:
    shape = list(xs[0].shape)
    shape[axis] = sum(x.shape[axis] for x in xs)
    result, start = launch.empty(tuple(shape), np.result_type(*(x.dtype for x in xs))), 0
    for x in xs:
        copy_into(slice_view(result, axis=axis, start=start, step=1, length=x.shape[axis]), x)
        start += x.shape[axis]
    return result


def embedding(table: Array, ids: Array, *, start: int) -> Array:
    rows, width = table.shape
    result = launch.empty((*ids.shape, width), table.dtype)
    row_bytes = width * table.dtype.itemsize
    word = math.gcd(row_bytes, launch.VECTOR_BYTES)
    breadth, unroll = row_bytes // word, unroll_for(word)
    kernel = launch.kernel("embedding.cu", "embedding", f"Word<{word}>", ids.dtype, unroll)
    blocks = ceil_div(ids.size * breadth, THREADS * unroll)
    kernel(blocks, THREADS, result, dense(table), dense(ids), ids.size, breadth, start, rows)
    return result


def _sorted_keys(ids: Array, start: int, rows: int, bits: np.int32) -> Array:
    """Our own merge sort, since a library's may wait for the device, which a CUDA graph cannot hold."""
    tokens, blocks = ids.size, ceil_div(ids.size, SORT_THREADS)
    keys, spare = launch.empty(tokens, INT64), launch.empty(tokens, INT64)
    make_keys = launch.kernel("embedding.cu", "make_keys", ids.dtype)
    make_keys(blocks, SORT_THREADS, keys, dense(ids), tokens, start, rows, bits)
    run = 1
    while run < tokens:
        launch.kernel("embedding.cu", "merge_runs", MERGE_WAYS)(blocks, SORT_THREADS, spare, keys, tokens, run)
        keys, spare, run = spare, keys, run * MERGE_WAYS
    return keys


def embedding_backward(grad: Array, ids: Array, *, start: int, rows: int, dtype: DType) -> Array:
    tokens, width = ids.size, grad.shape[-1]
    result = launch.array_module().zeros((rows, width), dtype)
    real, lanes = wide(grad.dtype, dtype), row_lanes(width, grad.dtype, dtype)
    bits = np.int32(tokens.bit_length())
    arguments = dense(grad), _sorted_keys(ids, start, rows, bits), tokens, width, rows, bits
    chunk_sums = launch.empty((tokens // CHUNK, width), real)
    sum_chunks = launch.kernel("embedding.cu", "sum_chunks", grad.dtype, real, lanes, CHUNK)
    sum_chunks(ceil_div(chunk_sums.size // lanes, THREADS), THREADS, chunk_sums, *arguments)
    sum_rows = launch.kernel("embedding.cu", "sum_rows", dtype, grad.dtype, real, lanes, CHUNK)
    sum_rows(ceil_div(grad.size // lanes, THREADS), THREADS, result, chunk_sums, *arguments)
    return result


KERNELS = {
    "slice": slice_view,
    "slice_backward": slice_backward,
    "concatenate": concatenate,
    "embedding": embedding,
    "embedding_backward": embedding_backward,
}
