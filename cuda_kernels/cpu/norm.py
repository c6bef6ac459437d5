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
    for block in row_blocks(rows):
        values = np.asarray(rows[block], real)
        if center:
            mean[block] = values.sum(axis=1) / width
            values = values - mean[block][:, None]
        rstd[block] = 1 / np.sqrt(np.vecdot(values, values) / width + eps)
        values = values * rstd[block][:, None]
        values *= weight
        if bias is not None:
            values += bias
        y[block] = values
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
        normal = (values - mean[block] if center else values) * rstd[block]
        dweight += np.einsum("rn,rn->n", dy, normal)
        if len(dtypes) == 3:
            dbias += dy.sum(axis=0)
        dnormal = dy * weight
        normal *= np.vecdot(dnormal, normal)[:, None] / width
        if center:
            normal += (dy @ weight)[:, None] / width
        dnormal -= normal
        np.multiply(dnormal, rstd[block], out=dx[block], casting="unsafe")
    results = (dx.reshape(x.shape), dweight, dbias)
    return tuple(result.astype(dtype, copy=False) for result, dtype in zip(results, dtypes, strict=False))


KERNELS = {"norm": norm, "norm_backward": norm_backward}
