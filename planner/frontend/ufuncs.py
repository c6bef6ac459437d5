"""NumPy's elementwise functions."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from math import inf, log
from typing import Any

import numpy as np

from mesh.errors import InputError
from planner.frontend.arrays import HANDLERS, TracedArray, implements, record, traced
from planner.frontend.dtypes import BOOL, checked_dtype, kind_of, loop_dtypes, promoted, scalar_dtype
from planner.frontend.shapes import with_rank
from strategy.graph import DType, Shape, is_float


@lru_cache(maxsize=1024)
def broadcast_shape(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise InputError(f"The shapes {', '.join(map(str, shapes))} cannot be broadcast together.") from None


def _operand(value: Any, dtype: DType) -> TracedArray:
    return traced(np.asarray(value, scalar_dtype(dtype)) if type(value) in (int, float) else value)


def elementwise(op: str, operands: Sequence[Any], dtype: DType) -> TracedArray:
    arrays = [traced(operand) for operand in operands]
    shape = broadcast_shape(*[array.shape for array in arrays])
    return record(op, [with_rank(array, len(shape)) if array.shape else array for array in arrays], shape, dtype)


def _ufunc(ufunc: np.ufunc, compute: str | Callable[..., Any], *inputs: Any, dtype: Any = None) -> TracedArray:
    """`compute` is an op, or a formula in other functions."""
    if dtype is not None:
        inputs = tuple(traced(value).astype(checked_dtype(dtype), copy=False) for value in inputs)
    *loop, result = loop_dtypes(ufunc, tuple([kind_of(value) for value in inputs]))
    operands = [_operand(value, kind) for value, kind in zip(inputs, loop, strict=True)]
    if isinstance(compute, str):
        if result != BOOL and all(x.dtype == BOOL for x in operands):  # kernels do no arithmetic on booleans alone
            operands = [x.astype(result) for x in operands]
        return elementwise(compute, operands, result)
    found: TracedArray = compute(*(x.astype(kind, copy=False) for x, kind in zip(operands, loop, strict=True)))
    return found.astype(result)


def truth(value: Any) -> TracedArray:
    array = traced(value)
    result: TracedArray = array if array.dtype == BOOL else array != 0
    return result


def _logical(op: str, *inputs: Any) -> TracedArray:
    return elementwise(op, [truth(value) for value in inputs], BOOL)


def _bitwise(logical: np.ufunc, *inputs: Any) -> Any:
    if promoted(*inputs) != BOOL:
        raise InputError("&, |, ^ and ~ can be traced on booleans only. Compare first, as in `(mask != 0) & other`.")
    return logical(*inputs)


def _logaddexp(a: Any, b: Any) -> Any:
    """Each branch is smooth, so the gradient is right where a equals b."""
    larger, smaller = where(a > b, a, b), where(a > b, b, a)
    return larger + np.log1p(np.exp(where(np.isinf(larger), -inf, smaller - larger)))


def _nearest_whole(a: Any) -> Any:
    """Halves go to the even neighbour."""
    low = np.floor(a)
    return low + ((a - low > 0.5) | ((a - low == 0.5) & (low % 2 == 1)))


def _whole(formula: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda a: formula(a) if is_float(a.dtype) else a


_SAME_NAME = (
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "maximum", "minimum"),
    *("negative", "absolute", "sign", "square", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh"),
    *("equal", "not_equal", "less", "less_equal"),
)
_UFUNCS: dict[np.ufunc, str | Callable[..., Any]] = {
    **{getattr(np, name): name for name in _SAME_NAME},
    np.fabs: "absolute",
    np.float_power: "power",
    np.positive: lambda a: a,
    np.conjugate: lambda a: a,
    np.reciprocal: lambda a: 1 / a,
    np.exp2: lambda a: 2.0**a,
    np.log2: lambda a: np.log(a) / log(2),
    np.log10: lambda a: np.log(a) / log(10),
    np.tan: lambda a: np.sin(a) / np.cos(a),
    np.sinh: lambda a: 0.5 * (np.expm1(a) - np.expm1(-a)),
    np.cosh: lambda a: 0.5 * (np.exp(a) + np.exp(-a)),
    np.arctanh: lambda a: 0.5 * (np.log1p(a) - np.log1p(-a)),
    np.hypot: lambda a, b: np.sqrt(a * a + b * b),
    np.logaddexp: _logaddexp,
    np.floor: _whole(lambda a: elementwise("floor", [a], a.dtype)),
    np.ceil: _whole(lambda a: -np.floor(-a)),
    np.trunc: _whole(lambda a: np.sign(a) * np.floor(abs(a))),
    np.rint: _nearest_whole,
    np.isnan: lambda a: a != a,
    np.isinf: lambda a: abs(a) == inf,
    np.isfinite: lambda a: abs(a) < inf,
}
HANDLERS.update({ufunc: partial(_ufunc, ufunc, compute) for ufunc, compute in _UFUNCS.items()})
HANDLERS.update(
    {
        # SciPy's go by name, so that it need not be imported.
        "erf": partial(_ufunc, np.exp, "erf"),
        "expit": partial(_ufunc, np.exp, "sigmoid"),
        np.greater: lambda a, b: np.less(b, a),
        np.greater_equal: lambda a, b: np.less_equal(b, a),
        np.logical_and: partial(_logical, "logical_and"),
        np.logical_or: partial(_logical, "logical_or"),
        np.logical_not: partial(_logical, "logical_not"),
        np.logical_xor: partial(_logical, "not_equal"),
        np.bitwise_and: partial(_bitwise, np.logical_and),
        np.bitwise_or: partial(_bitwise, np.logical_or),
        np.bitwise_xor: partial(_bitwise, np.logical_xor),
        np.invert: partial(_bitwise, np.logical_not),
    }
)


@implements(np.power)
def power(base: Any, exponent: Any) -> TracedArray:
    if type(exponent) is int and exponent == 2:
        return _ufunc(np.square, "square", base)
    return _ufunc(np.power, "power", base, exponent)


@implements(np.where)
def where(condition: Any, x: Any = None, y: Any = None) -> TracedArray:
    if x is None or y is None:
        raise InputError("np.where(condition) has a shape that depends on values. Use np.where(condition, x, y).")
    dtype = promoted(x, y)
    return elementwise("where", [truth(condition), _operand(x, dtype), _operand(y, dtype)], dtype)


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    """A value on a bound keeps its whole gradient, as in PyTorch."""
    a, low, high = traced(a), a_min if min is None else min, a_max if max is None else max
    if low is not None:
        a = where(a < low, low, a)
    if high is not None:
        a = where(a > high, high, a)
    return a.copy()


@implements(np.round, np.around)
def rounded(a: TracedArray, decimals: int = 0) -> Any:
    if not is_float(a.dtype) and decimals >= 0:
        return a.copy()
    return (np.rint(a * 10.0**decimals) / 10.0**decimals if decimals else np.rint(a)).astype(a.dtype)


def zero(dtype: DType) -> int:
    """A zero that leaves this type as it is."""
    return False if dtype == BOOL else 0


def rows_and_columns(rows: int, columns: int) -> tuple[TracedArray, TracedArray]:
    """Row and column numbers that broadcast to a matrix. A mask made from them stores no matrix in the graph."""
    return traced(np.arange(rows))[:, None], traced(np.arange(columns))[None, :]


@implements(np.tril)
def tril(m: TracedArray, k: int = 0) -> TracedArray:
    row, column = rows_and_columns(*(m.shape * 2)[-2:])
    return where(column <= row + k, m, zero(m.dtype))


@implements(np.triu)
def triu(m: TracedArray, k: int = 0) -> TracedArray:
    row, column = rows_and_columns(*(m.shape * 2)[-2:])
    return where(column >= row + k, m, zero(m.dtype))
