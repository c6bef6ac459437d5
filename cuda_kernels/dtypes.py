"""The element types that kernels store, and the wider ones that they compute in."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT64: DType = np.dtype(np.int64)
UINT64: DType = np.dtype(np.uint64)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
FLOATS = frozenset({BFLOAT16, FLOAT16, FLOAT32, FLOAT64})


def is_float(dtype: DType) -> bool:
    """NumPy's own tests do not count bfloat16 as a float."""
    return dtype in FLOATS


def wide(*dtypes: DType) -> DType:
    """The float type of the arithmetic on operands and results of these types."""
    return FLOAT64 if FLOAT64 in dtypes else FLOAT32


def widened(dtype: DType, real: DType) -> DType:
    """The type in which a formula sees an operand, when its floats are of type `real`."""
    if is_float(dtype):
        return real
    return BOOL if dtype == BOOL else INT64


def accumulator(source: DType, result: DType) -> DType:
    """The type in which elements of `source` are reduced. Integers stay exact."""
    if is_float(source):
        return wide(source, result)
    return UINT64 if source == UINT64 else INT64


def identity(how: str, dtype: DType) -> float:
    """The result of a "sum", "max" or "min" over no elements."""
    if how == "sum":
        return 0
    if is_float(dtype):
        lowest, highest = -np.inf, np.inf
    elif dtype == BOOL:
        lowest, highest = False, True
    else:
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    return {"max": lowest, "min": highest}[how]
