"""Two-operand einsum as one matrix product."""

import torch
from torch import Tensor

from cuda_kernels.aten import torch_dtype
from cuda_kernels.contraction import plan_contraction
from cuda_kernels.dtypes import DType


def einsum(a: Tensor, b: Tensor, *, subscripts: str, dtype: DType, out: Tensor | None = None) -> Tensor:
    return _contract(a, b, subscripts, torch_dtype(dtype), out, adding=False)


def einsum_add(a: Tensor, b: Tensor, total: Tensor, *, subscripts: str, dtype: DType) -> Tensor:
    return _contract(a, b, subscripts, total.dtype, total, adding=True)


def _contract(a: Tensor, b: Tensor, subscripts: str, dtype: torch.dtype, out: Tensor | None, adding: bool) -> Tensor:
    steps = () if out is None else out.stride()
    plan = plan_contraction(subscripts, a.shape, a.stride(), b.shape, b.stride(), 1, steps)
    if out is None:
        out = a.new_empty(plan.result_shape, dtype=dtype)
    if not (a.numel() and b.numel()):
        return out if adding else out.zero_()
    left, right = (x.permute(stack.axes).reshape(stack.shape) for x, stack in ((a, plan.a), (b, plan.b)))
    target = out.permute(plan.out.axes)
    if a.is_cuda and a.dtype != dtype == torch.float32:  # only a GPU multiplies narrow operands into a wide result
        product = torch.bmm(left, right, out_dtype=dtype)
        if not (adding or steps) and target.is_contiguous():
            return product.view(out.shape)
    elif plan.out.needs_copy:
        product = torch.bmm(left.to(dtype), right.to(dtype))
    else:
        _multiply(left.to(dtype), right.to(dtype), target.view(plan.out.shape), adding)
        return out
    (target.add_ if adding else target.copy_)(product.view(target.shape))
    return out


def _multiply(a: Tensor, b: Tensor, out: Tensor, adding: bool) -> None:
    """With beta 0, what `out` holds is not read."""
    if len(out) == 1:
        out[0].addmm_(a[0], b[0], beta=int(adding))
    else:
        out.baddbmm_(a, b, beta=int(adding))


KERNELS = {"einsum": einsum, "einsum_add": einsum_add}
