"""Real CUDA devices, through CuPy."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver, runtime

from cuda_kernels.capture import capture
from cuda_kernels.compiler import compile_kernel
from cuda_kernels.launch import Array, Extent, Kernel


@cache
def _attribute(device: int, attribute: int) -> int:
    return int(runtime.deviceGetAttribute(attribute, device))


@cache
def _architecture(device: int) -> int:
    return int(cupy.cuda.Device(device).compute_capability)


@cache
def _function(kernel: Kernel, device: int) -> Any:
    symbol, cubin = compile_kernel(kernel.source, kernel.name, _architecture(device))
    module = cupy.cuda.Module()
    module.load(cubin)
    function = module.get_function(symbol)
    static = driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function.ptr)
    most = _attribute(device, runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin) - static
    driver.funcSetAttribute(function.ptr, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most)
    return function


class CupyRuntime:
    """See `launch.Runtime`."""

    name = "cupy"
    xp: Any = cupy

    def device(self, index: int) -> AbstractContextManager[object]:
        device: AbstractContextManager[object] = cupy.cuda.Device(index)
        return device

    def current_device(self) -> int:
        return int(runtime.getDevice())

    def multiprocessors(self) -> int:
        return _attribute(runtime.getDevice(), runtime.cudaDevAttrMultiProcessorCount)

    def architecture(self) -> int:
        return _architecture(runtime.getDevice())

    def address(self, array: Array) -> int:
        pointer: int = array.data.ptr
        return pointer

    def launch(self, kernel: Kernel, grid: Extent, block: Extent, arguments: Sequence[Any], shared: int) -> None:
        values = tuple([0 if argument is None else argument for argument in arguments])
        _function(kernel, runtime.getDevice())(grid, block, values, shared)

    def synchronize(self) -> None:
        runtime.deviceSynchronize()

    def from_host(self, array: Array) -> Array:
        if not isinstance(array, cupy.ndarray):
            host = np.asarray(array, order="C")
            result = cupy.empty(host.shape, host.dtype)
            if result.size:
                result.set(host)
            return result
        if not array.flags.c_contiguous:
            with array.device:
                array = array.copy(order="C")
        result = cupy.empty(array.shape, array.dtype)
        self.copy(result, array)
        return result

    def to_host(self, array: Array) -> Array:
        return array.get()

    def upload(self, destination: Array, source: Array) -> None:
        destination.set(source)

    def capture(self, work: Callable[[], object]) -> Callable[[], None] | None:
        return capture(work)

    def copy(self, destination: Array, source: Array) -> None:
        if not source.size:
            return
        stream = cupy.cuda.get_current_stream()
        if source.data.device_id == destination.data.device_id:
            destination.data.copy_from_device_async(source.data, source.nbytes, stream)
            return
        with source.device:
            source_stream = cupy.cuda.get_current_stream()
            written = source_stream.record()
        stream.wait_event(written)
        destination.data.copy_from_device_async(source.data, source.nbytes, stream)
        copied = stream.record()
        with source.device:  # its memory pool may reuse the source as soon as the caller lets go of it
            source_stream.wait_event(copied)
