"""Slices, concatenation and table look-ups, with their gradients."""

import math
from collections.abc import Sequence

import numpy as np

from cuda_kernels import launch
from cuda_kernels.cpu.indexing import slice_view
from cuda_kernels.dtypes import DType, wide
from cuda_kernels.gpu.elementwise import copy_into, dense
from cuda_kernels.gpu.walk import THREADS, row_lanes, unroll_for
from cuda_kernels.launch import Array, ceil_div
from cuda_kernels.repeats import CHUNK, MERGE_WAYS, repeats_workspace

SORT_THREADS = 64  # small blocks spread a few thousand keys over all the multiprocessors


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


def embedding(table: Array, ids: Array, *, start: int, out: Array | None = None) -> Array:
    rows, width = table.shape
    result = launch.empty((*ids.shape, width), table.dtype) if out is None else out
    row_bytes = width * table.dtype.itemsize
    word = math.gcd(row_bytes, launch.VECTOR_BYTES)
    breadth, unroll = row_bytes // word, unroll_for(word)
    kernel = launch.kernel("embedding.cu", "embedding", f"Word<{word}>", ids.dtype, unroll)
    blocks = ceil_div(ids.size * breadth, THREADS * unroll)
    kernel(blocks, THREADS, result, dense(table), dense(ids), ids.size, breadth, start, rows)
    return result


def _sorted_keys(keys: Array, spare: Array, ids: Array, start: int, rows: int, bits: np.int32) -> tuple[Array, Array]:
    """Our own merge sort, since a library's may wait for the device, which a CUDA graph cannot hold.

    Returns the buffer that ends with the keys, and the other one.
    """
    tokens, blocks = ids.size, ceil_div(ids.size, SORT_THREADS)
    make_keys = launch.kernel("embedding.cu", "make_keys", ids.dtype)
    make_keys(blocks, SORT_THREADS, keys, dense(ids), tokens, start, rows, bits)
    run = 1
    while run < tokens:
        launch.kernel("embedding.cu", "merge_runs", MERGE_WAYS)(blocks, SORT_THREADS, spare, keys, tokens, run)
        keys, spare, run = spare, keys, run * MERGE_WAYS
    return keys, spare


def sum_by_row(
    result: Array, grad: Array, ids: Array, start: int, rows: int, scratch: Sequence[Array], sparse: bool
) -> Array:
    """Adds each row's sum to that row of `result`. If `sparse`, it gives both results of `sum_repeats` instead."""
    tokens, width, chunk_sums = ids.size, grad.shape[-1], scratch[2]
    real, lanes = chunk_sums.dtype, row_lanes(width, grad.dtype, result.dtype)
    bits = np.int32(tokens.bit_length())
    keys, found = _sorted_keys(scratch[0], scratch[1], ids, start, rows, bits)
    arguments = dense(grad), keys, tokens, width, rows, bits
    sum_chunks = launch.kernel("embedding.cu", "sum_chunks", grad.dtype, real, lanes, CHUNK)
    sum_chunks(ceil_div(chunk_sums.size // lanes, THREADS), THREADS, chunk_sums, *arguments)
    sum_rows = launch.kernel("embedding.cu", "sum_rows", result.dtype, grad.dtype, real, lanes, CHUNK)
    sum_rows(ceil_div(grad.size // lanes, THREADS), THREADS, result, found if sparse else None, chunk_sums, *arguments)
    return found


def embedding_backward(grad: Array, ids: Array, *, start: int, rows: int, dtype: DType) -> Array:
    total = launch.array_module().zeros((rows, grad.shape[-1]), dtype)
    return embedding_backward_add(grad, ids, total, start=start, rows=rows, dtype=dtype)


def embedding_backward_add(grad: Array, ids: Array, total: Array, *, start: int, rows: int, dtype: DType) -> Array:
    result = dense(total)
    scratch = [launch.empty(*one) for one in repeats_workspace(ids.size, grad.shape[-1], wide(grad.dtype, dtype))[1:]]
    sum_by_row(result, grad, ids, start, rows, scratch, sparse=False)
    return result


KERNELS = {
    "slice": slice_view,
    "slice_backward": slice_backward,
    "concatenate": concatenate,
    "embedding": embedding,
    "embedding_backward": embedding_backward,
    "embedding_backward_add": embedding_backward_add,
}
