"""The batched min-plus matrix product, in NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

BLOCK_BYTES = 1 << 18  # of sums in flight; they stay in the L2 cache beside the operands


def min_plus(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """`c[i, j, n]`, the minimum over k of `a[i, k, n] + b[k, j, n]`."""
    (rows, _, batch), columns = a.shape, b.shape[1]
    c = np.empty((rows, columns, batch), a.dtype)
    step = max(1, BLOCK_BYTES // b.nbytes)
    for start in range(0, rows, step):
        # A broadcast would leave NumPy inner loops as short as the batch. Repeating makes each one a whole table long.
        sums = a[start : start + step, :, None].repeat(columns, 2)
        sums += b
        np.minimum.reduce(sums, 1, out=c[start : start + step])
    return c
