"""Deals a plan's ranks over this machine's devices, and refuses a plan that they cannot hold."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from cuda_kernels import Backend, cuda_device_count, open_backend
from mesh.errors import DoesNotFitError, InputError, suggest
from planner.cost.simulator import simulate
from strategy.plan import Plan

DEVICES = ("auto", "cpu", "cuda")
MAX_HOSTED_RANKS = 512

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_REMEDY = "Use a smaller model, batch or micro-batch, recomputation, or a machine with more memory."


def open_device(device: str, turn: int = 0) -> Backend:
    """The CPU, or the GPU whose turn it is."""
    if device not in DEVICES:
        raise InputError(f"Unknown device {device!r}. {suggest(str(device), DEVICES)}")
    if device == "cpu" or (device == "auto" and not cuda_device_count()):
        return open_backend("cpu")
    return open_backend("cuda", turn % max(1, cuda_device_count()))


def deal_ranks(plan: Plan, device: str = "auto") -> dict[int, Backend]:
    """Ranks go round the GPUs in order, so a cluster of this machine's size gets one for each rank."""
    ranks = sorted(plan.devices.ranks)
    if len(ranks) > MAX_HOSTED_RANKS:
        raise InputError(
            f"The plan has {len(ranks):,} ranks, and one process hosts at most {MAX_HOSTED_RANKS}. "
            "To run the model here, plan it for a smaller cluster."
        )
    return {rank: open_device(device, turn) for turn, rank in enumerate(ranks)}


def require_room(plan: Plan, backends: Mapping[int, Backend]) -> None:
    """Ranks that share a device take turns, so only one of them needs its transient memory at a time."""
    held: Counter[str] = Counter()
    transient: Counter[str] = Counter()
    places: dict[str, Backend] = {}
    for stage, memory in zip(plan.stages, (plan.prediction or simulate(plan)).memory, strict=True):
        for rank in backends.keys() & stage.mesh.process_ids:
            place = f"GPU {backends[rank].index}" if backends[rank].name == "cupy" else "the host"
            places[place] = backends[rank]
            held[place] += sum(memory) - memory.transient
            transient[place] = max(transient[place], memory.transient)
    for place, backend in places.items():
        needed, free = held[place] + transient[place], free_bytes(backend)
        if needed > free:
            raise DoesNotFitError(
                f"Running {plan.graph.name} on {len(backends)} rank{'s' * (len(backends) > 1)} in this process needs "
                f"about {needed / 2**30:,.2f} GiB on {place}, which has {free / 2**30:,.2f} GiB free. {_REMEDY}"
            )


def free_bytes(backend: Backend) -> int:
    if backend.name == "cupy":
        with backend.activate():
            return int(backend.xp.cuda.runtime.memGetInfo()[0] + backend.xp.get_default_memory_pool().free_bytes())
    bounds = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with suppress(OSError):
        status = Path("/proc/meminfo").read_text("ascii")
        bounds += [1024 * int(count) for count in re.findall(r"MemAvailable: *(\d+) kB", status)]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            bounds.append(int(Path(path).read_text("ascii")))
    return min(bounds)


@contextmanager
def explaining_exhaustion() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:  # CuPy's is one too
        cause = f" ({str(error).rstrip('.')})" if str(error) else ""
        raise DoesNotFitError(f"This machine ran out of memory{cause}. {_REMEDY}") from error
