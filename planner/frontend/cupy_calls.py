"""Lets model code call `cupy.*` on traced arrays.

CuPy's functions do not dispatch on their arguments as NumPy's do. While a trace runs, each is replaced by a stand-in
that calls its NumPy namesake for traced arrays, and CuPy's own function for anything else and in other threads.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from threading import RLock
from types import ModuleType
from typing import Any

import numpy as np

from planner.frontend.arrays import RECORDING, TracedArray, recording, unsupported

_CONVERSIONS = {"array": True, "asarray": False, "asanyarray": False, "ascontiguousarray": False}  # do they copy?
_SWAPPING = RLock()


def _holds_traced(values: Any) -> bool:
    return any(type(one) is TracedArray or (type(one) in (list, tuple) and _holds_traced(one)) for one in values)


@cache
def _has_device() -> bool:
    from cuda_kernels import cuda_device_count

    return cuda_device_count() > 0


def _array_module(*arrays: Any) -> ModuleType:
    return sys.modules["cupy"] if recording().on_device else np


class _StandIn:
    def __init__(self, name: str, original: Any, namesake: Any) -> None:
        self._name, self._original, self._namesake = name, original, namesake

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not _holds_traced([*args, *kwargs.values()]):
            # Without a device, `cupy.arange` and its like make their constants on the host, so the model still plans.
            on_host = RECORDING.get() is not None and self._namesake is not None and not _has_device()
            return (self._namesake if on_host else self._original)(*args, **kwargs)
        if self._name in _CONVERSIONS and type(args[0]) is TracedArray:
            dtype = args[1] if len(args) > 1 else kwargs.get("dtype")
            return args[0].astype(args[0].dtype if dtype is None else dtype, copy=_CONVERSIONS[self._name])
        if self._namesake is None:
            raise unsupported(f"cupy.{self._name}")
        return self._namesake(*args, **kwargs)


def _stand_ins(cupy: ModuleType) -> Iterator[tuple[ModuleType, str, _StandIn]]:
    for module, twin in ((cupy, np), (cupy.linalg, np.linalg)):
        for name, original in list(vars(module).items()):
            if callable(original) and not isinstance(original, type | _StandIn) and not name.startswith("_"):
                namesake = _array_module if name == "get_array_module" else vars(twin).get(name)
                yield module, name, _StandIn(name, original, namesake)


@contextmanager
def cupy_redirected() -> Iterator[None]:
    cupy = sys.modules.get("cupy")
    if cupy is None:
        yield
        return
    with _SWAPPING:
        swaps = list(_stand_ins(cupy))
        for module, name, stand_in in swaps:
            setattr(module, name, stand_in)
        try:
            yield
        finally:
            for module, name, stand_in in swaps:
                setattr(module, name, stand_in._original)
