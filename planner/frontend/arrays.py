"""The symbolic array that model code is traced on. It hands each NumPy call to the function registered for it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from inspect import signature
from math import prod
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from mesh.errors import InputError
from planner.frontend.dtypes import checked_dtype
from strategy.builder import GraphBuilder, Term
from strategy.graph import Attribute, DType, Shape

Function = TypeVar("Function", bound=Callable[..., Any])

HANDLERS: dict[Any, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Spec:
    """Stands for an array of which only the shape and the dtype matter."""

    shape: Shape
    dtype: Any = "float32"


@dataclass(frozen=True)
class Recording:
    builder: GraphBuilder
    on_device: bool  # whether the traced arrays stand for CuPy's


RECORDING: ContextVar[Recording | None] = ContextVar("recording", default=None)


def implements(*functions: Any) -> Callable[[Function], Function]:
    def register(handler: Function) -> Function:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def dispatch(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    handler = HANDLERS.get(function) or HANDLERS.get(function.__name__)
    if handler is None:
        raise unsupported(_name(function))
    try:
        return handler(*args, **kwargs)
    except TypeError:
        try:
            signature(handler).bind(*args, **kwargs)
        except TypeError as mismatch:
            raise InputError(
                f"{_name(function)} cannot be traced with these arguments ({mismatch}). Leave out the optional ones."
            ) from None
        raise


def _name(function: Any) -> str:
    return f"{getattr(function, '__module__', 'numpy')}.{function.__name__}"


def unsupported(name: str) -> InputError:
    return InputError(f"{name} cannot be traced. Write it with the functions in docs/tracing.md or in planner.nn.")


def _needs_values(what: str, remedy: str) -> Callable[..., NoReturn]:
    def refuse(self: TracedArray, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(f"{what} needs the values of an array, but a trace knows only shapes and dtypes. {remedy}")

    return refuse


def _method(function: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: dispatch(function, args, kwargs)


class _Memory:
    """What an array shares with its views: the number of writes to it so far."""

    __slots__ = ("builder", "is_parameter", "writes")

    def __init__(self, builder: GraphBuilder) -> None:
        self.builder = builder
        self.writes = 0
        self.is_parameter = False


class TracedArray(NDArrayOperatorsMixin):
    __slots__ = ("_memory", "_term", "_writes", "dtype", "shape")

    def __init__(self, term: Term, view_of: Any = None) -> None:
        self._term = term
        self._memory: _Memory = view_of._memory if type(view_of) is TracedArray else _Memory(builder())
        self._memory.is_parameter |= not term.inputs and not term.derived
        self._writes = self._memory.writes
        self.shape: Shape = term.shape
        self.dtype: DType = term.dtype

    @property
    def term(self) -> Term:
        if self._writes != self._memory.writes:
            raise InputError(
                "This array is read after another view of its memory was changed in place, which cannot be traced. "
                "Write `x = x + y` for `x += y`, or copy the view first."
            )
        if self._memory.builder is not builder():
            raise InputError("This array was left over from another trace. Keep no traced arrays between calls.")
        return self._term

    def overwrite(self, value: TracedArray) -> None:
        """Other names for this object see the change. Other views of its memory cannot be read any more."""
        if self._memory.is_parameter:
            raise InputError("A parameter cannot be changed in place. Write `w = w + y` for `w += y`.")
        if value.shape != self.shape:
            raise InputError(f"A result of shape {value.shape} cannot be written into an array of shape {self.shape}.")
        self._term = value.astype(self.dtype, copy=False).term
        self._writes = self._memory.writes = self._memory.writes + 1

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **kwargs: Any) -> Any:
        if method != "__call__":
            raise unsupported(f"{_name(ufunc)}.{method}")
        result = dispatch(ufunc, inputs, kwargs)
        if out is None:
            return result
        (target,) = out
        if type(target) is not TracedArray:
            raise InputError(
                f"{_name(ufunc)} cannot write a traced result into a real array. Write `x = x + y` for `x += y`."
            )
        if not target.shape and target is inputs[0] and not recording().on_device:
            return result  # NumPy's scalars are immutable, so `+=` makes a new one
        if result.dtype.kind not in "biu" and target.dtype.kind in "biu":
            raise InputError(f"A {result.dtype} result cannot be written into an array of {target.dtype}.")
        target.overwrite(result)
        return target

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return dispatch(function, args, kwargs)

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        """CuPy's ufuncs call this, under whatever name they were imported."""
        name = kernel.name.removeprefix("cupy_").removeprefix("cupyx_scipy_special_")
        function = getattr(np, name, HANDLERS.get(name)) if name != kernel.name else None
        if function is None:
            raise unsupported(f"The CuPy kernel {kernel.name}")
        # A CuPy array among the operands could send the call back here.
        return function(*(traced(one) if on_device(one) else one for one in args), **kwargs)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return np

    def __deepcopy__(self, memo: Any) -> TracedArray:
        return self.copy()

    def __repr__(self) -> str:
        return f"TracedArray(shape={self.shape}, dtype={self.dtype})"

    def __format__(self, specification: str) -> str:
        return repr(self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[TracedArray]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> TracedArray:
        result: TracedArray = HANDLERS[operator.getitem](self, index)
        return result

    def __setitem__(self, index: Any, value: Any) -> None:
        HANDLERS[operator.setitem](self, index, value)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise _NoSuchAttributeError(*unsupported(f"ndarray.{name}").args)
        raise AttributeError(f"An array has no attribute {name!r}")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.swapaxes(-1, -2)

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return dispatch(np.reshape, (self, shape[0] if len(shape) == 1 else shape), kwargs)

    def transpose(self, *axes: Any) -> Any:
        return HANDLERS[np.transpose](self, axes[0] if len(axes) == 1 else axes or None)

    def astype(self, dtype: Any, *, copy: bool = True) -> TracedArray:
        dtype = checked_dtype(dtype)
        if dtype != self.dtype:
            return record("copy", [self], self.shape, dtype)
        return self.copy() if copy else self

    def copy(self, order: str = "C") -> TracedArray:
        return TracedArray(self.term)

    def flatten(self, order: str = "C") -> Any:
        return self.ravel(order).copy()

    all, any, argmax, argmin = map(_method, (np.all, np.any, np.argmax, np.argmin))
    sum, mean, var, std, max, min = map(_method, (np.sum, np.mean, np.var, np.std, np.max, np.min))
    clip, cumsum, diagonal, dot, trace = map(_method, (np.clip, np.cumsum, np.diagonal, np.dot, np.trace))
    ravel, repeat, squeeze, swapaxes, take = map(_method, (np.ravel, np.repeat, np.squeeze, np.swapaxes, np.take))
    round = _method(np.round)
    __copy__ = copy

    __bool__ = _needs_values("bool(), as in `if` or `max`,", "Choose with np.where, np.maximum or np.minimum.")
    __float__ = _needs_values("float()", "Keep the value as an array: return the loss itself.")
    __int__ = __index__ = _needs_values("int()", "Take sizes from .shape, and mask with np.where.")
    __array__ = _needs_values(
        "np.asarray(), or a function that calls it,",
        "Pass the array on as it is, join a list of them with np.stack, and index a real table as nn.constant(table).",
    )
    item = tolist = get = _needs_values("Copying to the host", "Keep the value as an array, and return it.")


class _NoSuchAttributeError(InputError, AttributeError):
    """An AttributeError too, so that `hasattr` still answers."""


def recording() -> Recording:
    current = RECORDING.get()
    if current is None:
        raise InputError("A traced array was used outside its trace. Keep no traced arrays between calls.")
    return current


def builder() -> GraphBuilder:
    return recording().builder


def on_device(value: Any) -> bool:
    return hasattr(value, "__cuda_array_interface__")


def on_host(value: Any) -> np.ndarray[Any, Any]:
    return np.asarray(value.get() if on_device(value) else value)


def traced(value: Any) -> TracedArray:
    """The value itself, or a constant that holds it."""
    if type(value) is TracedArray:
        return value
    array = on_host(value)
    checked_dtype(array.dtype)
    return TracedArray(builder().constant(array))


def record(op: str, inputs: Sequence[Any], shape: Shape, dtype: DType, **attributes: Attribute) -> TracedArray:
    return TracedArray(builder().apply(op, [traced(value).term for value in inputs], shape, dtype, **attributes))
