"""Clocks and a memory gauge that work on CUDA devices and on the CPU."""

from __future__ import annotations

import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median
from time import perf_counter
from typing import Any

from cuda_kernels import Backend

_SAMPLES, _SAMPLE_SECONDS, _MOST_CALLS = 3, 0.004, 100


class Stopwatch:
    """Adds up the device's time inside its `with` blocks, without making the host wait. Use it on the active device."""

    def __init__(self, backend: Backend) -> None:
        self._cuda = backend.xp.cuda if backend.name == "cupy" else None
        self._marks: list[Any] = []

    def _mark(self, *exception: object) -> None:
        if self._cuda:
            self._marks.append(self._cuda.Event())
            self._marks[-1].record()
        else:
            self._marks.append(perf_counter())

    __enter__ = __exit__ = _mark

    @property
    def seconds(self) -> float:
        pairs = zip(self._marks[::2], self._marks[1::2], strict=True)
        if not (self._cuda and self._marks):
            return float(sum(stop - start for start, stop in pairs))
        self._marks[-1].synchronize()
        return float(sum(self._cuda.get_elapsed_time(*pair) for pair in pairs)) / 1000


def call_seconds(backend: Backend, work: Callable[[], object]) -> float:
    """The median time of one call, among calls made back to back."""

    def sample(calls: int) -> float:
        watch = Stopwatch(backend)
        if backend.name == "cupy":
            work()  # keeps the device busy while the first timed call is being launched
        with watch:
            for _ in range(calls):
                work()
        return watch.seconds / calls

    with backend.activate():
        calls = round(min(_MOST_CALLS, 1 + _SAMPLE_SECONDS / max(min(sample(1), sample(1)), 1e-9)))
        return median(sample(calls) for _ in range(_SAMPLES))


@dataclass
class Usage:
    """Bytes allocated since the gauge started, and not yet freed."""

    now: int = 0
    peak: int = 0


@contextmanager
def memory_gauge(backend: Backend) -> Iterator[Usage]:
    """Counts what CuPy's pool hands out, or what NumPy allocates. It slows the host, and is read after the block."""
    usage = Usage()
    if backend.name == "cupy":
        with _pool_hook(backend, usage):
            yield usage
        return
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    tracemalloc.reset_peak()
    before = tracemalloc.get_traced_memory()[0]
    try:
        yield usage
        usage.now, usage.peak = (size - before for size in tracemalloc.get_traced_memory())
    finally:
        if not was_tracing:
            tracemalloc.stop()


def _pool_hook(backend: Backend, usage: Usage) -> Any:
    class Hook(backend.xp.cuda.MemoryHook):  # type: ignore[misc, name-defined]
        name = "meshplan"

        def malloc_postprocess(self, *, device_id: int, mem_size: int, mem_ptr: int, **others: int) -> None:
            if device_id == backend.index and mem_ptr:
                usage.now += mem_size
                usage.peak = max(usage.peak, usage.now)

        def free_postprocess(self, *, device_id: int, mem_size: int, **others: int) -> None:
            usage.now -= mem_size * (device_id == backend.index)

    return Hook()
