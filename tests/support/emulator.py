"""CUDA on the host: the kernels' own source, built with g++ and run on NumPy memory. See docs/kernels.md."""

import ctypes
import importlib.util
import math
import os
import platform
import shutil
import subprocess
import tempfile
from collections import Counter
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from cuda_kernels import compiler, launch
from cuda_kernels.backend import CudaBackend
from support import emulator_memory as memory
from support.emulator_graphs import Graph
from support.emulator_memory import DeviceArray, DeviceFault

HERE = Path(__file__).parent
# Every kernel that the emulator runs must also compile under NVRTC, for each of these.
ARCHITECTURES = [int(word) for word in os.environ.get("MESHPLAN_ARCHITECTURES", "90").split(",") if word]
MAX_GRID, MAX_BLOCK = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
MAX_THREADS, MAX_SHARED_BYTES, MAX_PARAMETER_BYTES = 1024, 227 * 1024, 32764

_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-fno-strict-aliasing", "-fno-exceptions")
_KERNEL_FLAGS = ("-Og", "-fwrapv", "-fvisibility-inlines-hidden", "-fno-gnu-unique", "-fsanitize=alignment,null")
_ENTRY = """
extern "C" void entry(void** arguments) {{ emulator::call(&{name}, arguments); }}
extern "C" int describe(int* parameters) {{ return emulator::describe(&{name}, parameters); }}
"""


def emulated_backends(count):
    """Backends for `count` devices. Work on one that touches another's memory, or the host's, raises DeviceFault."""
    if not shutil.which("g++"):
        pytest.skip("The CUDA emulator needs g++.")
    return [CudaBackend(EMULATOR, index) for index in range(count)]


def _load(source, flags, mode=ctypes.RTLD_LOCAL):
    def build():
        with tempfile.TemporaryDirectory() as folder:
            command = ["g++", *_FLAGS, "-x", "c++", "-", "-o", f"{folder}/built.so", *flags]
            done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
            if done.returncode:
                raise compiler.CompileError(done.stderr)
            return Path(folder, "built.so").read_bytes()

    path = compiler.cache_path(source, _FLAGS, flags, platform.machine())
    with tempfile.NamedTemporaryFile(prefix=path.name) as library:
        library.write(compiler.cached(path, build))
        library.flush()
        return ctypes.CDLL(library.name, mode)


@cache
def _run_grid():
    run_grid = _load((HERE / "emulator.cpp").read_text(), ("-O2",), ctypes.RTLD_GLOBAL).run_grid
    run_grid.restype = ctypes.c_char_p
    return run_grid


@cache
def _build(kernel):
    """The kernel's entry point, and the kind and size of each of its parameters."""
    if importlib.util.find_spec("cupy"):
        for architecture in ARCHITECTURES:
            compiler.compile_kernel(kernel.source, kernel.name, architecture)
    _run_grid()
    source = (HERE / "emulator.h").read_text() + kernel.source + _ENTRY.format(name=kernel.name)
    library = _load(source, (*_KERNEL_FLAGS, "-nostdlib", "-lgcc"))
    codes = (ctypes.c_int * 256)()
    return library.entry, [(chr(code >> 16), code & 0xFFFF) for code in codes[: library.describe(codes)]]


def _encode(argument):
    """The kinds of parameter that an argument can fill, and the bytes that CuPy would pass for it."""
    if argument is None or isinstance(argument, DeviceArray):
        return "p", np.array(0 if argument is None else EMULATOR.address(argument), np.int64)
    value = np.array(argument)
    if isinstance(argument, np.ndarray) and (value.size != 1 or value.dtype.kind != "V"):
        raise DeviceFault("A host array was passed to a kernel.")
    if value.dtype.name in ("float16", "bfloat16"):
        return "s", value
    return {"b": "i", "i": "ip", "u": "ip", "f": "f", "V": "s"}[value.dtype.kind], value


def _check_launch(grid, block, shared, parameters):
    within = all(0 < extent <= most for extent, most in zip(grid + block, MAX_GRID + MAX_BLOCK, strict=True))
    if not within or math.prod(block) > MAX_THREADS or shared > MAX_SHARED_BYTES:
        raise DeviceFault(f"CUDA refuses a grid of {grid} blocks of {block} threads with {shared} shared bytes.")
    if sum(size for _, size in parameters) > MAX_PARAMETER_BYTES:
        raise DeviceFault(f"CUDA refuses more than {MAX_PARAMETER_BYTES} bytes of parameters.")


class Emulator:
    """See `launch.Runtime`. `launches` counts the launches of each kernel."""

    name = "emulated"
    xp = memory.ArrayModule()

    def __init__(self):
        self.launches = Counter()
        self._addressed = {}  # the arrays whose addresses the next launch may hold

    @contextmanager
    def device(self, index):
        memory.active_devices.append(index)
        try:
            with launch.standing_in(self), np.errstate(all="ignore"):
                yield
        finally:
            memory.active_devices.pop()

    def current_device(self):
        return memory.current_device()

    def multiprocessors(self):
        return 2  # so few that small tests go round grid-stride loops

    def architecture(self):
        return 0  # below every real one: no path that needs special hardware is chosen

    def address(self, array):
        memory.check_local(array)
        self._addressed[id(array)] = array
        return array.ctypes.data

    def launch(self, kernel, grid, block, arguments, shared):
        entry, parameters = _build(kernel)
        grid, block = (*grid, 1, 1)[:3], (*block, 1, 1)[:3]
        _check_launch(grid, block, shared, parameters)
        if len(arguments) != len(parameters):
            raise DeviceFault(f"{kernel.name} takes {len(parameters)} arguments, not {len(arguments)}.")
        encoded = [_encode(argument) for argument in arguments]
        for position, ((kinds, value), (kind, size)) in enumerate(zip(encoded, parameters, strict=True)):
            if kind not in kinds or value.nbytes != size:
                wanted = {"p": "pointer", "i": "integer", "f": "float", "s": "struct"}[kind]
                raise DeviceFault(f"Argument {position} of {kernel.name} is {value.dtype}, not a {size}-byte {wanted}.")
        pointers = (ctypes.c_void_p * len(encoded))(*(value.ctypes.data for _, value in encoded))
        addressed, self._addressed = self._addressed, {}
        self.launches[kernel.name] += 1
        if error := _run_grid()(entry, pointers, (ctypes.c_uint * 6)(*grid, *block), int(shared)):
            raise DeviceFault(f"{kernel.name}: {error.decode()}")
        for array in addressed.values():
            memory.check_guards(array)

    def synchronize(self):
        """A launch has finished when it returns."""

    def from_host(self, array):
        return memory.upload(array)

    def to_host(self, array):
        memory.check_local(array)
        return np.array(array, order="C")

    def upload(self, destination, source):
        memory.check_local(destination)
        np.copyto(np.asarray(destination), source, casting="no")

    def capture(self, work):
        return Graph(self, work)

    def copy(self, destination, source):
        memory.check_local(destination)
        alike = (destination.size, destination.dtype) == (source.size, source.dtype)
        if not (
            alike and isinstance(source, DeviceArray) and destination.flags.c_contiguous & source.flags.c_contiguous
        ):
            raise DeviceFault("A copy between devices takes contiguous device arrays of one size and dtype.")
        np.asarray(destination).reshape(-1)[:] = np.asarray(source).reshape(-1)


EMULATOR = Emulator()
