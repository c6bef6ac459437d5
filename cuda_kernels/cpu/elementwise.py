"""Evaluates a formula on broadcast operands, block by block."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from cuda_kernels.cpu.blocks import HostArray, blocks, broadcast_part
from cuda_kernels.cpu.erf import erf
from cuda_kernels.dtypes import DType, wide, widened


class _Math:
    """The functions that a formula may call, on arrays and Python numbers."""

    def __init__(self, real: DType) -> None:
        self._real = real
        self.abs, self.sign, self.floor = np.abs, np.sign, np.floor
        self.exp, self.log = self._on_reals(np.exp), self._on_reals(np.log)
        self.expm1, self.log1p = self._on_reals(np.expm1), self._on_reals(np.log1p)
        self.sin, self.cos = self._on_reals(np.sin), self._on_reals(np.cos)
        self.sqrt, self.tanh, self.erf = self._on_reals(np.sqrt), self._on_reals(np.tanh), self._on_reals(erf)

    def _on_reals(self, function: Callable[[HostArray], HostArray]) -> Callable[[Any], HostArray]:
        return lambda x: function(self.real(x))

    def _alike(self, a: Any, b: Any) -> tuple[HostArray, HostArray]:
        """Left to itself, NumPy takes an integer and a float, or two Python floats, to float64."""
        dtype = np.result_type(a, b)
        if dtype.kind == "f":
            dtype = self._real
        return np.asarray(a, dtype), np.asarray(b, dtype)

    def real(self, x: Any) -> HostArray:
        return np.asarray(x, self._real)

    def sigmoid(self, x: Any) -> Any:
        denominator = np.exp(-self.real(x))
        denominator += 1
        return 1 / denominator

    def pow(self, base: Any, exponent: Any) -> Any:
        if isinstance(exponent, int | float) and exponent in (2, 3):
            base, _ = self._alike(base, exponent)
            return base * base if exponent == 2 else base * base * base
        base, exponent = self._alike(base, exponent)
        if base.dtype == self._real:
            return np.power(base, exponent)
        # NumPy refuses negative powers of integers, which a device cannot do. Both round them toward zero.
        return np.power(base, np.abs(exponent)) * ((exponent >= 0) | (np.abs(base) == 1))

    def maximum(self, a: Any, b: Any) -> Any:
        return np.maximum(*self._alike(a, b))

    def minimum(self, a: Any, b: Any) -> Any:
        return np.minimum(*self._alike(a, b))

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        return np.where(condition, *self._alike(a, b))


_math = cache(_Math)


def elementwise(
    *operands: HostArray, formula: Callable[..., Any], dtypes: tuple[DType, ...], shape: tuple[int, ...]
) -> tuple[HostArray, ...]:
    real = wide(*(x.dtype for x in operands), *dtypes)
    results = tuple(np.empty(shape, dtype) for dtype in dtypes)
    with np.errstate(all="ignore"):
        for block in blocks(shape):
            parts = [np.asarray(broadcast_part(x, block), widened(x.dtype, real)) for x in operands]
            values = formula(_math(real), *parts)
            for result, value in zip(results, values if isinstance(values, tuple) else (values,), strict=True):
                result[block] = np.asarray(value)
    return results


KERNELS = {"elementwise": elementwise}
