"""Two-operand einsum on NumPy's BLAS."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuda_kernels.contraction import Contraction, contract
from cuda_kernels.cpu.shards import accumulate
from cuda_kernels.dtypes import DType, wide


def einsum(
    a: NDArray[Any], b: NDArray[Any], *, subscripts: str, dtype: DType, out: NDArray[Any] | None = None
) -> NDArray[Any]:
    """`out` is a C-contiguous array of the result's shape and dtype, to fill in place of a new one."""
    real = wide(a.dtype, dtype)
    a, b = a.astype(real, copy=False), b.astype(real, copy=False)
    result: NDArray[Any] = contract(np, _multiply, a, b, subscripts, real, out if dtype == real else None)
    if out is None or out is result:
        return result.astype(dtype, copy=False)
    out[...] = result
    return out


def einsum_add(a: NDArray[Any], b: NDArray[Any], total: NDArray[Any], *, subscripts: str, dtype: DType) -> NDArray[Any]:
    """Adds the einsum to `total` in place, rounding once, and returns `total`."""
    accumulate(total, einsum(a, b, subscripts=subscripts, dtype=wide(a.dtype, dtype)))
    return total


def _multiply(plan: Contraction, a: NDArray[Any], b: NDArray[Any], out: NDArray[Any]) -> None:
    np.matmul(a.reshape(plan.a.shape), b.reshape(plan.b.shape), out=out.reshape(plan.out.shape, copy=False))


KERNELS = {"einsum": einsum, "einsum_add": einsum_add}
