"""Softmax, norms, rotary embedding, cross-entropy, and the operators that have no rule."""

import torch
from torch import Tensor

from cuda_kernels.aten import opaque, opaque_backward, torch_dtype
from cuda_kernels.dtypes import DType
from planner.pytorch.kernels.common import as_rows, row_blocks, wide
from planner.pytorch.kernels.indexing import local_ids

_aten = torch.ops.aten


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def softmax_backward(grad: Tensor, y: Tensor) -> Tensor:
    return torch._softmax_backward_data(grad.to(y.dtype), y, -1, y.dtype)


def _for_norm(*tensors: Tensor) -> list[Tensor]:
    """On 16-bit floats, only the GPU's kernels keep their statistics wide."""
    dtypes = {x.dtype for x in tensors}
    return [(x if x.is_cuda and len(dtypes) == 1 else x.to(wide(*dtypes))).contiguous() for x in tensors]


def norm(x: Tensor, *affine: Tensor, eps: float, center: bool) -> tuple[Tensor, Tensor, Tensor]:
    """`affine` is the weight, and the bias if there is one."""
    values, weight, *biases = _for_norm(x, *affine)
    bias, mean = next(iter(biases), None), x.new_zeros(x.shape[:-1], dtype=wide(values.dtype))
    if not x.numel():
        return x.clone(), mean, mean.clone()
    if center:
        y, mean, rstd = _aten.native_layer_norm(values, weight.shape, weight, bias, eps)
    elif x.is_cuda and bias is None:
        y, rstd = _aten._fused_rms_norm(values, weight.shape, weight, eps)
    else:
        length = torch.linalg.vector_norm(values, dim=-1, keepdim=True, dtype=mean.dtype)
        rstd = length.square_().div_(len(weight)).add_(eps).rsqrt_()
        y = (values * rstd).mul_(weight)
        y = y if bias is None else y.add_(bias)
    return y.to(x.dtype), mean.view(x.shape[:-1]), rstd.view(x.shape[:-1])


def norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, mean: Tensor, rstd: Tensor, *, center: bool, dtypes: tuple[DType, ...]
) -> tuple[Tensor, ...]:
    grad, x, weight = _for_norm(grad, x, weight)
    mean, rstd = mean.contiguous()[..., None], rstd.contiguous()[..., None]
    has_bias = len(dtypes) == 3
    if not x.numel():
        results = x.clone(), torch.zeros_like(weight), torch.zeros_like(weight)
    elif center:  # of the bias, the kernel reads only the shape and the dtype
        wanted = [True, True, has_bias]
        results = _aten.native_layer_norm_backward(grad, x, weight.shape, mean, rstd, weight, weight, wanted)
    elif x.is_cuda and not has_bias:
        results = _aten._fused_rms_norm_backward(grad, x, weight.shape, rstd, weight, [True, True])
    else:
        normal = x * rstd
        products = grad * normal
        along = products @ (weight.to(products.dtype) / -len(weight))
        dx = normal.mul_(along[..., None]).addcmul_(grad, weight).mul_(rstd)
        results = dx, *(as_rows(terms).sum(0, dtype=rstd.dtype) for terms in (products, grad)[: len(dtypes) - 1])
    return tuple(result.to(torch_dtype(dtype)) for result, dtype in zip(results, dtypes, strict=False))


def rotary(x: Tensor, cos: Tensor, sin: Tensor, *, inverse: bool) -> Tensor:
    halves = x.unflatten(-1, (2, x.shape[-1] // 2))
    y, sin, turn = halves * cos[:, :, None, None], sin[:, :, None], -1 if inverse else 1
    y[..., 0, :].addcmul_(halves[..., 1, :], sin, value=-turn)
    y[..., 1, :].addcmul_(halves[..., 0, :], sin, value=turn)
    return y.reshape(x.shape).to(x.dtype)


def cross_entropy_statistics(logits: Tensor, labels: Tensor, *, start: int) -> tuple[Tensor, Tensor]:
    """PyTorch's own kernel needs all classes on one rank."""
    rows, real = as_rows(logits), wide(logits.dtype)
    logsumexp = rows.new_full((len(rows),), -torch.inf, dtype=torch.float64)
    if not rows.numel():
        return logsumexp.view(labels.shape), rows.new_zeros(labels.shape, dtype=real)
    for block in row_blocks(len(rows), rows.shape[1], rows.device):
        shift = rows[block].amax(1).to(real).nan_to_num_(torch.nan, 0, 0)
        logsumexp[block] = (rows[block] - shift[:, None]).exp_().sum(1).double().log_().add_(shift)
    columns, outside = local_ids(labels, start, rows.shape[1])
    picked = rows.gather(1, columns).to(real).masked_fill_(outside, 0)
    return logsumexp.view(labels.shape), picked.view(labels.shape)


def cross_entropy_backward(grad: Tensor, logits: Tensor, labels: Tensor, logsumexp: Tensor, *, start: int) -> Tensor:
    rows, real = as_rows(logits), wide(grad.dtype, logits.dtype)
    result = rows.new_empty(rows.shape)
    if rows.numel():
        grad, logsumexp = grad.reshape(-1, 1), logsumexp.reshape(-1, 1)
        shift = logsumexp.to(real)
        scale = (grad * (shift - logsumexp).exp()).to(real)  # makes up for the rounding of the shift
        for block in row_blocks(len(rows), rows.shape[1], rows.device):
            torch.mul((rows[block] - shift[block]).exp_(), scale[block], out=result[block])
        columns, outside = local_ids(labels, start, rows.shape[1])
        probabilities = (rows.gather(1, columns) - logsumexp).exp()
        result.scatter_(1, columns, (grad * (probabilities - (~outside).to(real))).to(result.dtype))
    return result.view(logits.shape)


KERNELS = {
    "softmax": softmax,
    "softmax_backward": softmax_backward,
    "norm": norm,
    "norm_backward": norm_backward,
    "rotary": rotary,
    "cross_entropy_statistics": cross_entropy_statistics,
    "cross_entropy_backward": cross_entropy_backward,
    "opaque": opaque,
    "opaque_backward": opaque_backward,
}
