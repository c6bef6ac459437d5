"""Two-operand einsum on NumPy's BLAS."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuda_kernels.contraction import Contraction, contract
from cuda_kernels.dtypes import DType, wide


def einsum(a: NDArray[Any], b: NDArray[Any], *, subscripts: str, dtype: DType) -> NDArray[Any]:
    real = wide(a.dtype, dtype)
    result: NDArray[Any] = contract(
        np, _multiply, a.astype(real, copy=False), b.astype(real, copy=False), subscripts, real
    )
    return result.astype(dtype, copy=False)


def _multiply(plan: Contraction, a: NDArray[Any], b: NDArray[Any], out: NDArray[Any]) -> None:
    np.matmul(a.reshape(plan.a.shape), b.reshape(plan.b.shape), out=out.reshape(plan.out.shape, copy=False))


KERNELS = {"einsum": einsum}
