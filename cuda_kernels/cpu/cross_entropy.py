"""Cross-entropy over a range of the vocabulary: the statistics that ranks combine, and the gradient.

The logsumexp is float64. Rounded to float32 beside large logits, it would give probabilities that do not sum to 1.
"""

import numpy as np

from cuda_kernels.cpu.blocks import HostArray, as_rows, row_blocks
from cuda_kernels.cpu.indexing import local_ids
from cuda_kernels.dtypes import wide


def cross_entropy_statistics(logits: HostArray, labels: HostArray, *, start: int) -> tuple[HostArray, HostArray]:
    real, rows = wide(logits.dtype), as_rows(logits)
    logsumexp, picked = np.empty(len(rows)), np.zeros(len(rows), real)
    with np.errstate(divide="ignore", over="ignore"):
        for block in row_blocks(rows):
            values = np.asarray(rows[block], real)
            shift = values.max(axis=1, initial=-np.inf)
            shift[np.isinf(shift)] = 0
            values = values - shift[:, None]
            logsumexp[block] = np.log(np.exp(values, out=values).sum(axis=1), dtype=np.float64) + shift
    positions, columns = local_ids(labels, start, rows.shape[1])
    picked[positions] = rows[positions, columns]
    return logsumexp.reshape(labels.shape), picked.reshape(labels.shape)


def cross_entropy_backward(
    grad: HostArray, logits: HostArray, labels: HostArray, logsumexp: HostArray, *, start: int
) -> HostArray:
    real, rows = wide(grad.dtype, logits.dtype), as_rows(logits)
    grad, logsumexp = np.asarray(grad, real).reshape(-1), logsumexp.reshape(-1)
    shift = logsumexp.astype(real)
    scale = (grad * np.exp(shift - logsumexp)).astype(real)
    dlogits = np.empty(rows.shape, logits.dtype)
    for block in row_blocks(rows):
        values = np.asarray(rows[block], real) - shift[block][:, None]
        np.multiply(np.exp(values, out=values), scale[block][:, None], out=dlogits[block], casting="unsafe")
    positions, columns = local_ids(labels, start, rows.shape[1])
    probabilities = np.exp(np.asarray(rows[positions, columns], real) - logsumexp[positions])
    dlogits[positions, columns] = grad[positions] * (probabilities - 1)
    return dlogits.reshape(logits.shape)


KERNELS = {"cross_entropy_statistics": cross_entropy_statistics, "cross_entropy_backward": cross_entropy_backward}
