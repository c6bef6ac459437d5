"""Batched min-plus matrix products: the inner step of the search."""

import numpy as np

from cuda_kernels.cpu.blocks import BLOCK_ELEMENTS, HostArray, blocks, broadcast_part


def min_plus(a: HostArray, b: HostArray) -> HostArray:
    """c[i, j, n] = min over k of a[i, k, n] + b[k, j, n]. Costs may be +inf, but not -inf or NaN."""
    (rows, depth, batch), columns = a.shape, b.shape[1]
    if (b.shape[0], b.shape[2]) != (depth, batch):
        raise ValueError(f"min_plus cannot multiply the shapes {a.shape} and {b.shape}.")
    sizes = rows, columns, batch
    order = sorted(range(3), key=sizes.__getitem__)  # NumPy's inner loop is quick only along a long axis
    axes = [axis + 1 for axis in order]
    left = np.ascontiguousarray(a.transpose(1, 0, 2)[:, :, None].transpose(0, *axes))
    right = np.ascontiguousarray(b[:, None].transpose(0, *axes))
    c = np.full([sizes[axis] for axis in order], np.inf, np.result_type(a, b))
    for block in blocks(c.shape):
        best = c[block]
        lefts, rights = (broadcast_part(x, (slice(None), *block)) for x in (left, right))
        step = 2 * BLOCK_ELEMENTS // best.size
        for k in range(0, depth, step):
            np.minimum(best, (lefts[k : k + step] + rights[k : k + step]).min(axis=0), out=best)
    return np.ascontiguousarray(c.transpose(np.argsort(order)))


KERNELS = {"min_plus": min_plus}
