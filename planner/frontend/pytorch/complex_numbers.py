"""Complex tensors as pairs of real ones, as far as rotary embeddings use them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mesh.errors import InputError
from planner.frontend.arrays import TracedArray
from planner.frontend.pytorch import aten
from planner.frontend.pytorch.aten.table import cast
from planner.frontend.pytorch.views import family
from strategy.graph import DType

# They move the elements of their first argument, so they treat both parts alike.
_MOVES = {"alias", "clone", "contiguous", "detach", "expand", "flatten", "index", "index_select", "narrow", "permute"}
_MOVES |= {"reshape", "select", "slice", "squeeze", "to", "transpose", "unflatten", "unsqueeze", "view"}


@dataclass(frozen=True)
class Complex:
    real: Any
    imag: Any


def _product(a: Any, b: Any) -> Complex:
    if not isinstance(a, Complex | complex):
        a, b = b, a
    if not isinstance(b, Complex | complex):
        return Complex(a.real * b, a.imag * b)
    return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "complex": Complex,
    "polar": lambda length, angle: Complex(length * np.cos(angle), length * np.sin(angle)),
    "view_as_complex": lambda x: Complex(x[..., 0], x[..., 1]),
    "view_as_real": lambda z: np.stack([z.real, z.imag], -1),
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "_conj": lambda z: Complex(z.real, -z.imag),
    "mul": _product,
}


def apply(target: str, args: Sequence[Any], kwargs: Mapping[str, Any], dtype: DType) -> Any:
    name, real = family(target), np.zeros((), dtype).real.dtype
    if name in FUNCTIONS:
        result = FUNCTIONS[name](*args)
    elif name in _MOVES and isinstance(args[0], Complex):
        result = Complex(*(aten.apply(target, [part, *args[1:]], kwargs, real) for part in vars(args[0]).values()))
    else:
        raise InputError(f"{target} cannot be traced on complex numbers. Compute with the real and imaginary parts.")
    if dtype.kind == "c":
        return Complex(cast(result.real, real), cast(result.imag, real))
    return cast(result if type(result) is TracedArray else result.real, real)
