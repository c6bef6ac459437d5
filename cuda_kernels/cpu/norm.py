"""Layer norm and RMS norm over the last axis, and their gradients."""

import numpy as np

from cuda_kernels.cpu.blocks import HostArray, as_rows, row_blocks
from cuda_kernels.dtypes import DType, wide


def norm(
    x: HostArray, weight: HostArray, bias: HostArray | None = None, *, eps: float, center: bool
) -> tuple[HostArray, HostArray, HostArray]:
    real = wide(x.dtype, weight.dtype, (weight if bias is None else bias).dtype)
    rows, width = as_rows(x), max(x.shape[-1], 1)
    weight, bias = np.asarray(weight, real), None if bias is None else np.asarray(bias, real)
    y, mean, rstd = np.empty(rows.shape, x.dtype), np.zeros(len(rows), real), np.empty(len(rows), real)
    ones = np.ones(rows.shape[1], real)  # BLAS adds up short rows several times faster than `sum` does
    for block in row_blocks(rows):
        values = np.asarray(rows[block], real)
        result = y[block] if y.dtype == real else np.empty(values.shape, real)
        if center:
            mean[block] = values @ ones / width
            values = np.subtract(values, mean[block][:, None], out=result)
        rstd[block] = 1 / np.sqrt(np.vecdot(values, values) / width + eps)
        np.multiply(values, rstd[block][:, None], out=result)
        result *= weight
        if bias is not None:
            result += bias
        if y.dtype != real:
            y[block] = result
    return y.reshape(x.shape), mean.reshape(x.shape[:-1]), rstd.reshape(x.shape[:-1])


def norm_backward(
    grad: HostArray,
    x: HostArray,
    weight: HostArray,
    mean: HostArray,
    rstd: HostArray,
    *,
    center: bool,
    dtypes: tuple[DType, ...],
) -> tuple[HostArray, ...]:
    real = wide(grad.dtype, x.dtype, weight.dtype, rstd.dtype, *dtypes)
    grad_rows, rows, width = as_rows(grad), as_rows(x), max(x.shape[-1], 1)
    weight, mean, rstd = np.asarray(weight, real), mean.reshape(-1, 1), rstd.reshape(-1, 1)
    dx = np.empty(rows.shape, dtypes[0])
    dweight, dbias = np.zeros_like(weight), np.zeros_like(weight)
    for block in row_blocks(rows):
        dy, values = np.asarray(grad_rows[block], real), np.asarray(rows[block], real)
        normal, ones = (values - mean[block] if center else values) * rstd[block], np.ones(len(dy), real)
        products = dy * normal
        dweight += ones @ products
        if len(dtypes) == 3:
            dbias += ones @ dy
        normal *= (products @ weight)[:, None] / width
        dnormal = np.multiply(dy, weight, out=products)
        if center:
            normal += (dy @ weight)[:, None] / width
        dnormal -= normal
        np.multiply(dnormal, rstd[block], out=dx[block], casting="unsafe")
    results = (dx.reshape(x.shape), dweight, dbias)
    return tuple(result.astype(dtype, copy=False) for result, dtype in zip(results, dtypes, strict=False))


KERNELS = {"norm": norm, "norm_backward": norm_backward}
