"""Softmax over the last axis, and its gradient."""

import numpy as np

from cuda_kernels.cpu.blocks import HostArray, as_rows, row_blocks
from cuda_kernels.dtypes import wide


def softmax(x: HostArray) -> HostArray:
    rows = as_rows(x)
    y = np.empty(rows.shape, x.dtype)
    with np.errstate(invalid="ignore"):
        for block in row_blocks(rows):
            values = np.asarray(rows[block], wide(x.dtype))
            values = values - values.max(axis=1, keepdims=True, initial=-np.inf)
            np.exp(values, out=values)
            np.divide(values, values.sum(axis=1, keepdims=True), out=y[block], casting="unsafe")
    return y.reshape(x.shape)


def softmax_backward(grad: HostArray, y: HostArray) -> HostArray:
    real = wide(grad.dtype, y.dtype)
    grad_rows, y_rows = as_rows(grad), as_rows(y)
    dx = np.empty(y_rows.shape, y.dtype)
    for block in row_blocks(y_rows):
        dy, probabilities = np.asarray(grad_rows[block], real), np.asarray(y_rows[block], real)
        np.multiply(dy - np.vecdot(dy, probabilities)[:, None], probabilities, out=dx[block], casting="unsafe")
    return dx.reshape(y.shape)


KERNELS = {"softmax": softmax, "softmax_backward": softmax_backward}
