"""The error function, which NumPy lacks: a Taylor series about the nearest point of a fine grid."""

import math
from functools import cache

import numpy as np

from cuda_kernels.cpu.blocks import HostArray
from cuda_kernels.dtypes import FLOAT32, FLOAT64, DType

_LIMIT = 6  # erf rounds to 1 from here on, even in float64
_POINTS_PER_UNIT = 256
_TERMS = {FLOAT32: 4, FLOAT64: 7}


@cache
def _coefficients(dtype: DType) -> list[HostArray]:
    """For each power of the distance from a grid point, in grid steps, its coefficient at every point."""
    points = np.arange(-_LIMIT * _POINTS_PER_UNIT, _LIMIT * _POINTS_PER_UNIT + 1) / _POINTS_PER_UNIT
    derivatives = [np.array([math.erf(point) for point in points]), 2 / math.sqrt(math.pi) * np.exp(-(points**2))]
    for order in range(2, _TERMS[dtype]):
        derivatives.append(-2 * points * derivatives[-1] - 2 * (order - 2) * derivatives[-2])
    return [
        (d / (math.factorial(order) * _POINTS_PER_UNIT**order)).astype(dtype) for order, d in enumerate(derivatives)
    ]


def erf(x: HostArray) -> HostArray:
    """erf of a float32 or float64 array, within a few roundings."""
    position = np.clip(x, -_LIMIT, _LIMIT) * _POINTS_PER_UNIT
    nearest = np.rint(position)
    position -= nearest
    # A NaN picks an arbitrary point, and reaches the result through its position.
    with np.errstate(invalid="ignore"):
        point = (nearest + _LIMIT * _POINTS_PER_UNIT).astype(np.intp)
    *lower, highest = _coefficients(x.dtype)
    result: HostArray = highest.take(point, mode="clip")
    for coefficient in reversed(lower):
        result *= position
        result += coefficient.take(point, mode="clip")
    return result
