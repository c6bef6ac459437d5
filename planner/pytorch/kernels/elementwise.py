"""Formulas, as PyTorch's own kernel where it has one and otherwise operator by operator, and reductions."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from cuda_kernels.aten import torch_dtype
from cuda_kernels.dtypes import DType, identity
from planner.pytorch.kernels.common import accumulator, wide
from strategy.lowering.chains import Chain
from strategy.ops.elementwise import FUNCTIONS, Formula, fused

_aten = torch.ops.aten

# The forward and the backward kernel. The latter takes what the derivatives read, in the order of their names.
_NATIVE: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "gelu": (functional.gelu, lambda a, g: _aten.gelu_backward(g, a)),
    "gelu_tanh": (
        partial(functional.gelu, approximate="tanh"),
        lambda a, g: _aten.gelu_backward(g, a, approximate="tanh"),
    ),
    "relu": (torch.relu, lambda g, y: _aten.threshold_backward(g, y, 0)),
    "sigmoid": (torch.sigmoid, _aten.sigmoid_backward),
    "silu": (functional.silu, lambda a, g: _aten.silu_backward(g, a)),
    "silu_multiply": (
        lambda a, b: functional.silu(a).mul_(b),
        lambda a, b, g: (_aten.silu_backward(g * b, a), functional.silu(a).mul_(g)),
    ),
    "tanh": (torch.tanh, _aten.tanh_backward),
}
_NATIVE_FORMULAS = {
    formula: kernel
    for name, kernels in _NATIVE.items()
    for formula, kernel in zip(
        (FUNCTIONS[name].formula, fused(tuple(FUNCTIONS[name].derivatives.values()))[0]), kernels, strict=True
    )
}


class _Math:
    """The functions that a formula may call, on tensors and Python numbers."""

    def __init__(self, real: torch.dtype, device: torch.device) -> None:
        self._real, self._device = real, device

    def __getattr__(self, name: str) -> Callable[[Any], Tensor]:
        """The functions from reals to reals have PyTorch's names."""
        return lambda x: getattr(torch, name)(self.real(x))

    def _tensor(self, x: Any) -> Tensor:
        if isinstance(x, Tensor):
            return x
        return torch.full((), x, dtype=self._real if isinstance(x, float) else None, device=self._device)

    def _alike(self, a: Any, b: Any) -> tuple[Tensor, Tensor]:
        a, b = self._tensor(a), self._tensor(b)
        return (self.real(a), self.real(b)) if a.is_floating_point() or b.is_floating_point() else (a, b)

    def real(self, x: Any) -> Tensor:
        return self._tensor(x).to(self._real)

    def abs(self, x: Any) -> Tensor:
        return self._tensor(x).abs()

    def sign(self, x: Any) -> Tensor:
        value = self._tensor(x)
        return torch.where(value.isnan(), value, value.sign())

    def floor(self, x: Any) -> Tensor:
        return self._tensor(x).floor()

    def pow(self, base: Any, exponent: Any) -> Tensor:
        return torch.pow(*self._alike(base, exponent))

    def maximum(self, a: Any, b: Any) -> Tensor:
        return torch.maximum(*self._alike(a, b))

    def minimum(self, a: Any, b: Any) -> Tensor:
        return torch.minimum(*self._alike(a, b))

    def where(self, condition: Tensor, a: Any, b: Any) -> Tensor:
        return torch.where(condition.bool(), *self._alike(a, b))


class _Results(TorchFunctionMode):  # type: ignore[misc]
    """Collects the results of operators, apart from those that pass on their operand."""

    def __init__(self) -> None:
        self.made: list[Any] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor) and result is not args[0]:
            self.made.append(result)
        return result


_math = cache(_Math)


@cache
def _rounds_once(formula: Formula, operands: int) -> bool:
    """Whether the formula has no intermediate value. PyTorch's operators compute wide, so it then needs no casts."""
    ones = torch.ones(operands, dtype=torch.float32, device="cpu").unbind()
    with _Results() as results:
        values = _listed(formula(_math(torch.float32, torch.device("cpu")), *ones))
    return all(any(one is value for value in values) for one in results.made)


def _listed(values: Any) -> tuple[Any, ...]:
    return values if isinstance(values, tuple) else (values,)


def _widened(x: Tensor, real: torch.dtype) -> Tensor:
    return x if x.dtype == torch.bool else x.to(real if x.is_floating_point() else torch.int64)


def _evaluate(formula: Formula, operands: Sequence[Tensor], dtypes: set[torch.dtype], device: torch.device) -> Any:
    """A chain goes link by link, so that each link can use its own kernel."""
    kinds = dtypes.union(x.dtype for x in operands)
    first = next(iter(kinds))
    is_uniform = len(kinds) == 1 and first.is_floating_point
    real = first if is_uniform else wide(*kinds)
    if isinstance(formula, Chain):
        others = list(operands[formula.count :])
        between = _math(real, device).real(_evaluate(formula.inner, operands[: formula.count], {real}, device)[0])
        for position in formula.positions:
            others.insert(position, between)
        return _evaluate(formula.outer, others, dtypes, device)
    if is_uniform and formula in _NATIVE_FORMULAS and len({x.shape for x in operands}) == 1:
        return _listed(_NATIVE_FORMULAS[formula](*operands))
    if real.itemsize < 4 and not _rounds_once(formula, len(operands)):
        real = wide(real)
    return _listed(formula(_math(real, device), *(x if x.dtype == real else _widened(x, real) for x in operands)))


def elementwise(
    *operands: Tensor, formula: Formula, dtypes: tuple[DType, ...], shape: tuple[int, ...], device: torch.device
) -> tuple[Tensor, ...]:
    wanted = list(map(torch_dtype, dtypes))
    results: list[Tensor] = []
    for value, dtype in zip(_evaluate(formula, operands, set(wanted), device), wanted, strict=True):
        if not isinstance(value, Tensor):
            value = torch.full(shape, value, dtype=dtype, device=device)
        if value.shape != shape or value.dtype != dtype or any(value is one for one in (*operands, *results)):
            value = torch.empty(shape, dtype=dtype, device=device).copy_(value)
        results.append(value)
    return tuple(results)


def reduce(x: Tensor, *, how: str, axes: tuple[int, ...], dtype: DType) -> Tensor:
    result = torch_dtype(dtype)
    if not x.numel():
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return x.new_full(shape, identity(how, dtype), dtype=result)
    if not axes:  # which to PyTorch means all of them
        return x.to(result, copy=True)
    if how == "sum":
        return x.sum(axes, keepdim=True, dtype=accumulator(x.dtype, result)).to(result)
    return (x.amax if how == "max" else x.amin)(axes, keepdim=True).to(result)


def cumsum(x: Tensor, *, reverse: bool) -> Tensor:
    sums = (x.flip(-1) if reverse else x).cumsum(-1, dtype=accumulator(x.dtype, x.dtype)).to(x.dtype)
    return sums.flip(-1) if reverse else sums


KERNELS = {"elementwise": elementwise, "reduce": reduce, "cumsum": cumsum}
