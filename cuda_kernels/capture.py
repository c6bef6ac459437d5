"""Records launches as a CUDA graph, through CuPy."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import cupy
from cupy import cuda

# A graph keeps its working memory. It must leave this many times the most that any graph takes, for work outside them.
_ROOM = 2

_graphs: "weakref.WeakSet[_Graph]" = weakref.WeakSet()


@cache
def _stream(device: int) -> Any:
    """Capture needs a stream other than the default one. With one for each device, cuBLAS needs one workspace."""
    return cuda.Stream(non_blocking=True)


class _Graph:
    """It owns the memory in which its kernels work. Arrays made during the capture are valid only as long as it is."""

    def __init__(self, work: Callable[[], object]) -> None:
        self.device: int = cuda.runtime.getDevice()
        self._blocks: list[Any] = []
        weakref.finalize(self, self._blocks.clear)  # the pool knows the list too, and may outlive this
        # Freed arrays go back to this pool, so the graph reuses memory just as the work does.
        pool = cuda.MemoryPool(_lender(self._blocks))
        with _stream(self.device) as stream, cuda.using_allocator(pool.malloc):
            stream.begin_capture()
            try:
                work()
                self._graph = stream.end_capture()
            except BaseException:
                with suppress(RuntimeError):  # the stream leaves capture mode even when this fails
                    stream.end_capture()
                self._blocks.clear()
                raise
            finally:
                pool.free_all_blocks()
        self.bytes: int = sum(block.size for block in self._blocks)
        _graphs.add(self)

    def __call__(self) -> None:
        self._graph.launch()


def _lender(blocks: list[Any]) -> Callable[[int], Any]:
    """An allocator whose blocks the pool cannot free, as it would when memory runs short or it is emptied."""

    def lend(size: int) -> Any:
        block = cuda.Memory(size)
        blocks.append(block)
        return cuda.MemoryPointer(cuda.UnownedMemory(block.ptr, size, None, block.device_id), 0)

    return lend


def capture(work: Callable[[], object]) -> Callable[[], None] | None:
    """See `launch.Runtime`. What the default pool has cached stands for the memory that the work needs."""
    pool = cupy.get_default_memory_pool()
    sizes = [pool.free_bytes(), *(graph.bytes for graph in _graphs if graph.device == cuda.runtime.getDevice())]
    if _ROOM * max(sizes) > cuda.runtime.memGetInfo()[0]:
        return None
    pool.free_all_blocks()
    return _Graph(work)
