"""Turns a formula into C++ statements, by calling it on symbols. Types combine as they do in the NumPy twin."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from cuda_kernels.dtypes import BOOL, DType, is_float


class Kind(IntEnum):
    """The C++ types of values, in the order of promotion. The kernel defines `Real`."""

    bool = 0
    int64 = 1
    Real = 2


def kind_of(dtype: DType) -> Kind:
    if is_float(dtype):
        return Kind.Real
    return Kind.bool if dtype == BOOL else Kind.int64


def _operator(pattern: str, least: Kind = Kind.bool, result: Kind | None = None) -> Callable[..., Any]:
    return lambda *operands: operands[0].math.apply(pattern, *operands, least=least, result=result)


@dataclass(frozen=True, eq=False)
class _Symbol:  # noqa: PLW1641  (like an array, it compares by element and has no hash)
    math: "_Math"
    text: str
    kind: Kind

    __array_ufunc__ = None  # makes a NumPy scalar on the left defer to the operators below
    __add__ = __radd__ = _operator("{0} + {1}")
    __mul__ = __rmul__ = _operator("{0} * {1}")
    __and__ = __rand__ = _operator("{0} & {1}")
    __or__ = __ror__ = _operator("{0} | {1}")
    __sub__, __rsub__ = _operator("{0} - {1}", Kind.int64), _operator("{1} - {0}", Kind.int64)
    __truediv__, __rtruediv__ = _operator("{0} / {1}", Kind.Real), _operator("{1} / {0}", Kind.Real)
    __floordiv__ = _operator("floor_quotient({0}, {1})", Kind.int64)
    __rfloordiv__ = _operator("floor_quotient({1}, {0})", Kind.int64)
    __mod__ = _operator("floor_remainder({0}, {1})", Kind.int64)
    __rmod__ = _operator("floor_remainder({1}, {0})", Kind.int64)
    __neg__ = _operator("-{0}", Kind.int64)
    __eq__ = _operator("{0} == {1}", result=Kind.bool)
    __ne__ = _operator("{0} != {1}", result=Kind.bool)
    __lt__ = _operator("{0} < {1}", result=Kind.bool)
    __le__ = _operator("{0} <= {1}", result=Kind.bool)
    __gt__ = _operator("{0} > {1}", result=Kind.bool)
    __ge__ = _operator("{0} >= {1}", result=Kind.bool)

    def __invert__(self) -> "_Symbol":
        return self.math.apply("!{0}" if self.kind == Kind.bool else "~{0}", self)

    def __bool__(self) -> bool:
        raise TypeError("A formula cannot branch on a value. Use m.where(condition, a, b).")


class _Math:
    """The functions that a formula may call. Each adds a statement."""

    def __init__(self) -> None:
        self.statements: list[str] = []
        for name in ("exp", "log", "log1p", "expm1", "sqrt", "tanh", "sin", "cos", "erf", "sigmoid"):
            setattr(self, name, partial(self.apply, name + "({0})", least=Kind.Real))
        self.real = partial(self.apply, "{0}", least=Kind.Real)
        self.abs, self.sign = partial(self.apply, "magnitude({0})"), partial(self.apply, "sign({0})")
        self.maximum, self.minimum = partial(self.apply, "maximum({0}, {1})"), partial(self.apply, "minimum({0}, {1})")

    def symbol(self, value: Any) -> _Symbol:
        if isinstance(value, _Symbol):
            return value
        if isinstance(value, bool | np.bool_):
            return _Symbol(self, "true" if value else "false", Kind.bool)
        if isinstance(value, Integral):
            return _Symbol(self, f"int64({int(value) % 2**64}ull)", Kind.int64)
        if math.isfinite(value):
            return _Symbol(self, f"Real({float(value)!r})", Kind.Real)
        factor = 0 if math.isnan(value) else np.sign(value)
        return _Symbol(self, f"Real(infinity<Real>() * {int(factor)})", Kind.Real)

    def apply(self, pattern: str, *operands: Any, least: Kind = Kind.bool, result: Kind | None = None) -> _Symbol:
        """Promote the operands to one kind, no lower than `least`, and name the value of `pattern` on them."""
        symbols = [self.symbol(operand) for operand in operands]
        common = max(least, *(symbol.kind for symbol in symbols))
        value = _Symbol(self, f"v{len(self.statements)}", common if result is None else result)
        expression = pattern.format(*(f"{common.name}({symbol.text})" for symbol in symbols))
        self.statements.append(f"const {value.kind.name} {value.text} = {expression};")
        return value

    def floor(self, x: Any) -> _Symbol:
        return self.apply("floor({0})" if self.symbol(x).kind == Kind.Real else "{0}", x)

    def pow(self, base: Any, exponent: Any) -> _Symbol:
        multiplied = isinstance(exponent, int | float) and exponent in (2, 3)
        pattern = " * ".join(["{0}"] * int(exponent)) if multiplied else "power({0}, {1})"
        return self.apply(pattern, base, exponent, least=Kind.int64)

    def where(self, condition: Any, a: Any, b: Any) -> _Symbol:
        return self.apply(self.symbol(condition).text + " ? {0} : {1}", a, b)


def translate(formula: Callable[..., Any], operands: Sequence[tuple[str, DType]]) -> tuple[list[str], list[str]]:
    """The statements that compute the formula on these C++ expressions, and an expression for each result."""
    functions = _Math()
    kinds = [(text, kind_of(dtype)) for text, dtype in operands]
    values = formula(functions, *(_Symbol(functions, f"convert<{kind.name}>({text})", kind) for text, kind in kinds))
    results = [functions.symbol(value).text for value in (values if isinstance(values, tuple) else (values,))]
    return functions.statements, results
