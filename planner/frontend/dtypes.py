"""The element types that a traced model may use, and NumPy's promotion between them."""

from functools import cache
from typing import Any

import numpy as np

from mesh.errors import InputError
from strategy.graph import BFLOAT16, FLOAT32, DType, is_float, widened

BOOL: DType = np.dtype(np.bool_)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT64: DType = np.dtype(np.float64)

Kind = Any  # a dtype, or int or float for Python's numbers, which take the type of the arrays that they meet


def checked_dtype(dtype: Any) -> DType:
    try:
        found: DType = np.dtype(dtype)
    except TypeError:
        raise InputError(f"{dtype!r} is not a NumPy dtype. Use one such as 'float32' or 'int64'.") from None
    if not found.isnative or not (found.kind in "biu" or found in (FLOAT32, BFLOAT16, FLOAT16, FLOAT64)):
        raise InputError(f"The dtype {found} is not supported. Use bool, an integer, bfloat16 or float16 to float64.")
    return found


def kind_of(value: Any) -> Kind:
    if type(value) in (int, float):
        return type(value)
    return value.dtype if hasattr(value, "dtype") else np.asarray(value).dtype


def loop_dtypes(ufunc: np.ufunc, kinds: tuple[Kind, ...]) -> tuple[DType, ...]:
    """The types in which the ufunc takes these operands, then the type of its result."""
    # `float` and the dtype float64 compare equal, so the key of the cache says which is meant.
    return _loop_dtypes(ufunc, kinds, tuple(map(type, kinds)))


@cache
def _loop_dtypes(ufunc: np.ufunc, kinds: tuple[Kind, ...], _: object) -> tuple[DType, ...]:
    # NumPy lacks rules for bfloat16, which takes those of float16. The two together give float32.
    dtypes = [kind for kind in kinds if isinstance(kind, np.dtype)]
    if BFLOAT16 not in dtypes:
        return ufunc.resolve_dtypes((*kinds, None))
    stand_in = FLOAT32 if FLOAT16 in dtypes else FLOAT16
    loop = ufunc.resolve_dtypes((*(stand_in if kind == BFLOAT16 else kind for kind in kinds), None))
    return tuple(BFLOAT16 if dtype == FLOAT16 else dtype for dtype in loop)


def promoted(*values: Any) -> DType:
    """The common type of arrays and Python numbers."""
    kinds = sorted(map(kind_of, values), key=lambda kind: isinstance(kind, type))
    dtype: DType = np.dtype(kinds[0])
    for kind in kinds[1:]:
        dtype = loop_dtypes(np.maximum, (dtype, kind))[-1]
    return dtype


def floating(dtype: DType) -> DType:
    """The type of a mean of such values."""
    return dtype if is_float(dtype) else FLOAT64


def scalar_dtype(dtype: DType) -> DType:
    """The type in which a Python number is kept when it meets values of this type."""
    if is_float(dtype):
        return widened(dtype)
    return BOOL if dtype == BOOL else INT64
