"""Two-operand einsum on cuBLAS."""

from math import prod

import numpy as np

from cuda_kernels import launch
from cuda_kernels.contraction import Contraction, Stack, contract
from cuda_kernels.dtypes import FLOAT64, DType
from cuda_kernels.gpu import cublas
from cuda_kernels.gpu.cublas import Matrices
from cuda_kernels.launch import VECTOR_BYTES, Array

# The fast 16-bit kernels of cuBLAS need every line of a matrix on a 16-byte boundary, which a vocabulary of 50,257
# rules out. Copying to padded lines should pay once all three sides of the product are this long (an estimate).
PADDING_PAYS_FROM = 256

_COPY_THREADS, _COPY_ITEMS = 256, 8


def einsum(a: Array, b: Array, *, subscripts: str, dtype: DType, out: Array | None = None) -> Array:
    if dtype == FLOAT64 != a.dtype:  # cuBLAS widens to float32 only
        a, b = a.astype(dtype), b.astype(dtype)
    return contract(launch.array_module(), _multiply, a, b, subscripts, dtype, out)


def _multiply(plan: Contraction, a: Array, b: Array, out: Array) -> None:
    (count, rows, inner), columns = plan.a.shape, plan.b.shape[2]
    pad = a.itemsize == 2 and min(rows, inner, columns) >= PADDING_PAYS_FROM
    stacks = plan.a, plan.b, plan.out
    given = [
        Matrices(launch.address(x), x.dtype, stack.leading_dimension, stack.batch_stride)
        for x, stack in zip((a, b, out), stacks, strict=True)
    ]
    used, buffers = list(given), []
    for term, stack in enumerate(stacks):
        if pad and not _is_aligned(given[term]):
            lines, length = _lines(stack)
            pitch = launch.ceil_div(length, 64) * 64
            buffers.append(launch.empty((count, lines, pitch), given[term].dtype))
            used[term] = Matrices(launch.address(buffers[-1]), given[term].dtype, pitch, lines * pitch)
    _copy(used[0], given[0], plan.a)
    _copy(used[1], given[1], plan.b)
    # cuBLAS is column-major: it sees a row-major matrix as its transpose, and (a b)' is b' a'.
    if plan.out.row_major:
        cublas.gemm(
            (not plan.b.row_major, not plan.a.row_major), columns, rows, inner, used[1], used[0], used[2], count
        )
    else:
        cublas.gemm((plan.a.row_major, plan.b.row_major), rows, columns, inner, used[0], used[1], used[2], count)
    _copy(given[2], used[2], plan.out)


def _is_aligned(x: Matrices) -> bool:
    return (x.address | (x.leading_dimension | x.batch_stride) * x.dtype.itemsize) % VECTOR_BYTES == 0


def _lines(stack: Stack) -> tuple[int, int]:
    """How many contiguous lines a matrix has, and their length."""
    _, rows, columns = stack.shape
    return (rows, columns) if stack.row_major else (columns, rows)


def _copy(target: Matrices, source: Matrices, stack: Stack) -> None:
    if target is source:
        return
    lines, length = _lines(stack)
    grid = stack.shape[0], lines, launch.ceil_div(length, _COPY_THREADS * _COPY_ITEMS)
    layouts = [value for x in (target, source) for value in (x.address, x.batch_stride, x.leading_dimension)]
    copy = launch.kernel("copy_lines.cu", "copy_lines", np.dtype(f"u{source.dtype.itemsize}"), _COPY_ITEMS)
    copy(prod(grid), _COPY_THREADS, *layouts, np.uint32(lines), np.uint32(grid[2]), length)


KERNELS = {"einsum": einsum}
