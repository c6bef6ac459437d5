"""Slices, concatenation and table look-ups, with their gradients."""

from collections.abc import Iterator

import numpy as np

from cuda_kernels.cpu.blocks import HostArray, as_rows
from cuda_kernels.dtypes import DType, wide


def slice_view(x: HostArray, *, axis: int, start: int, step: int, length: int) -> HostArray:
    """A view, of a NumPy or a CuPy array."""
    stop = start + step * length
    cut = slice(start, stop if stop >= 0 else None, step) if length else slice(0)
    return x[(slice(None),) * axis + (cut,)]


def slice_backward(grad: HostArray, *, axis: int, start: int, step: int, size: int) -> HostArray:
    result = np.zeros((*grad.shape[:axis], size, *grad.shape[axis + 1 :]), grad.dtype)
    slice_view(result, axis=axis, start=start, step=step, length=grad.shape[axis])[...] = grad
    return result


def concatenate(*xs: HostArray, axis: int) -> HostArray:
    return np.concatenate(xs, axis=axis)


def local_ids(ids: HostArray, start: int, count: int) -> tuple[HostArray, HostArray]:
    """The flat positions of the ids that lie in start..start+count, and those ids counted from start."""
    local = ids.reshape(-1).astype(np.int64) - start
    positions = np.flatnonzero((local >= 0) & (local < count))
    return positions, local[positions]


def embedding(table: HostArray, ids: HostArray, *, start: int, out: HostArray | None = None) -> HostArray:
    rows, width = table.shape
    positions, found = local_ids(ids, start, rows)
    if out is not None and found.size == ids.size:
        return table.take(found.reshape(ids.shape), axis=0, out=out, mode="clip")  # the default mode buffers `out`
    if out is not None:
        out[...] = 0
        as_rows(out)[positions] = table[found]
        return out
    result: HostArray = table[found]
    if found.size < ids.size:
        result, present = np.zeros((ids.size, width), table.dtype), result
        result[positions] = present
    return result.reshape(*ids.shape, width)


def uses_by_count(positions: HostArray, counts: HostArray) -> Iterator[tuple[HostArray, HostArray]]:
    """For consecutive runs of `positions`: a mask of the runs that have one length, and their positions as a matrix.

    Rows that are used equally often can then be summed together, many times faster than by np.add.at.
    """
    firsts = np.cumsum(counts) - counts
    for count in np.unique(counts):
        alike = counts == count
        yield alike, positions[firsts[alike, None] + np.arange(count)]


def embedding_backward(grad: HostArray, ids: HostArray, *, start: int, rows: int, dtype: DType) -> HostArray:
    total = np.zeros((rows, grad.shape[-1]), dtype)
    return embedding_backward_add(grad, ids, total, start=start, rows=rows, dtype=dtype)


def embedding_backward_add(
    grad: HostArray, ids: HostArray, total: HostArray, *, start: int, rows: int, dtype: DType
) -> HostArray:
    """`total` plus the table's gradient. It may use the memory of `total`, and touches only the rows looked up."""
    grad = as_rows(grad)
    positions, found = local_ids(ids, start, rows)
    positions = positions[np.argsort(found, kind="stable")]
    used, counts = np.unique(found, return_counts=True)
    for alike, uses in uses_by_count(positions, counts):
        total[used[alike]] = total[used[alike]] + grad[uses].sum(axis=1, dtype=wide(grad.dtype, dtype))
    return total


KERNELS = {
    "slice": slice_view,
    "slice_backward": slice_backward,
    "concatenate": concatenate,
    "embedding": embedding,
    "embedding_backward": embedding_backward,
    "embedding_backward_add": embedding_backward_add,
}
