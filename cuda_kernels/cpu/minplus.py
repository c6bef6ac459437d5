"""Batched min-plus matrix products: the inner step of the search."""

import numpy as np

from cuda_kernels.cpu.blocks import HostArray

BLOCK_BYTES = 1 << 18  # a block of b and one of sums stay in the L2 cache together
BATCH_STEP = 64


def min_plus(a: HostArray, b: HostArray) -> HostArray:
    """c[i, j, n] = min over k of a[i, k, n] + b[k, j, n]. Costs may be +inf, but not -inf or NaN."""
    (rows, depth, batch), columns = a.shape, b.shape[1]
    if (b.shape[0], b.shape[2]) != (depth, batch):
        raise ValueError(f"min_plus cannot multiply the shapes {a.shape} and {b.shape}.")
    a = a.astype(np.promote_types(a.dtype, b.dtype), copy=False)
    if not (a.size and b.size):
        return np.full((rows, columns, batch), np.inf, a.dtype)
    entries = BLOCK_BYTES // a.itemsize
    width = min(batch, max(BATCH_STEP, entries // (depth * columns)))
    step = max(1, entries // (columns * width))
    parts = []
    for n in range(0, batch, width):
        left, right = a[:, :, n : n + width], b[:, :, n : n + width]
        best = _product(left[:, :step], right[:step])
        for k in range(step, depth, step):
            np.minimum(best, _product(left[:, k : k + step], right[k : k + step]), out=best)
        parts.append(best)
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2)


def _product(a: HostArray, b: HostArray) -> HostArray:
    """The product with a `b` of about one block."""
    a, b = np.ascontiguousarray(a), np.ascontiguousarray(b)
    c = np.empty((len(a), *b.shape[1:]), a.dtype)
    step = max(1, BLOCK_BYTES // b.nbytes)
    for i in range(0, len(a), step):
        # A broadcast would leave NumPy inner loops as short as the batch. Repeating makes each as long as all of b.
        sums = a[i : i + step, :, None].repeat(b.shape[1], axis=2)
        sums += b
        np.minimum.reduce(sums, axis=1, out=c[i : i + step])
    return c


KERNELS = {"min_plus": min_plus}
