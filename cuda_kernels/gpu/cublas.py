"""cuBLAS's strided batched product through ctypes, since CuPy's own bindings refuse to run during graph capture."""

import ctypes
from collections.abc import Callable
from ctypes import c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from cuda_kernels import launch
from cuda_kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType, wide
from mesh.errors import InputError

WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends from Hopper on

_DATA_TYPES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2, BFLOAT16: 14}
_COMPUTE_TYPES = {FLOAT32: 68, FLOAT64: 70}  # neither allows TF32
_ZERO_AND_ONE = {real: np.array([0, 1], real) for real in _COMPUTE_TYPES}
_DEFAULT_ALGORITHM = -1
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16

stand_ins: dict[str, Callable[..., None]] = {}
"""By runtime name, what an emulator runs in place of cublasGemmStridedBatchedEx_64. It is given no handle."""


class Matrices(NamedTuple):
    """A stack of column-major matrices on the current device. Strides are in elements."""

    address: int
    dtype: DType
    leading_dimension: int
    batch_stride: int


def gemm(
    transposed: tuple[bool, bool], m: int, n: int, k: int, a: Matrices, b: Matrices, c: Matrices, count: int, add: bool
) -> None:
    """Sets c[i] to op(a[i]) @ op(b[i]), or adds that, where op(a[i]) is m by k and op(b[i]) is k by n."""
    real = wide(c.dtype)
    zero, one = _scalar_addresses(real)
    call = stand_ins.get(launch.runtime().name, _call)
    call(
        *transposed, m, n, k, one, *_spell(a), *_spell(b), one if add else zero, *_spell(c), count, _COMPUTE_TYPES[real]
    )


def _spell(x: Matrices) -> tuple[int, int, int, int]:
    return x.address, _DATA_TYPES[x.dtype], x.leading_dimension, x.batch_stride


@cache
def _scalar_addresses(real: DType) -> tuple[int, int]:
    zero = _ZERO_AND_ONE[real].ctypes.data
    return zero, zero + real.itemsize


def _call(*arguments: int) -> None:
    handle = _handle(launch.runtime().current_device())
    handle.use(launch.array_module().cuda.get_current_stream().ptr)
    _library().cublasGemmStridedBatchedEx_64(handle.pointer, *arguments, _DEFAULT_ALGORITHM)


class _Handle:
    """One for each device, since a handle cannot be made while a stream is being captured."""

    def __init__(self) -> None:
        self.pointer = c_void_p()
        self._stream: int | None = None
        self._workspaces: dict[int, Any] = {}  # streams run at once, and a captured graph keeps its address
        _library().cublasCreate_v2(ctypes.byref(self.pointer))
        _library().cublasSetMathMode(self.pointer, _DISALLOW_REDUCED_PRECISION_REDUCTION)

    def use(self, stream: int) -> None:
        if stream == self._stream:
            return
        if stream not in self._workspaces:  # never from a graph's own pool, which it would keep alive
            self._workspaces[stream] = launch.array_module().get_default_memory_pool().malloc(WORKSPACE_BYTES)
        _library().cublasSetStream_v2(self.pointer, stream)
        _library().cublasSetWorkspace_v2(self.pointer, self._workspaces[stream].ptr, WORKSPACE_BYTES)
        self._stream = stream


@cache
def _handle(device: int) -> _Handle:
    return _Handle()


@cache
def _library() -> ctypes.CDLL:
    from cuda import pathfinder

    try:
        library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
    except pathfinder.DynamicLibNotFoundError as error:
        raise InputError(
            "cuBLAS is not installed. Run pip install 'meshplan[cuda13]' or 'meshplan[cuda12]'."
        ) from error
    library.cublasGetStatusString.restype = ctypes.c_char_p

    def check(status: Any, function: Any, arguments: tuple[Any, ...]) -> Any:
        if status:
            raise RuntimeError(f"{function.__name__}{arguments}: {library.cublasGetStatusString(status).decode()}")
        return status

    matrices = [c_void_p, c_int, c_int64, c_int64]
    operands = [c_int, c_int, c_int64, c_int64, c_int64, c_void_p, *matrices, *matrices, c_void_p, *matrices]
    parameters: dict[str, list[Any]] = {
        "cublasCreate_v2": [],
        "cublasSetMathMode": [c_int],
        "cublasSetStream_v2": [c_void_p],
        "cublasSetWorkspace_v2": [c_void_p, c_size_t],
        "cublasGemmStridedBatchedEx_64": [*operands, c_int64, c_int, c_int],
    }
    for name, after_handle in parameters.items():
        function = getattr(library, name)
        function.argtypes, function.errcheck = [c_void_p, *after_handle], check
    return library
