"""How ranks exchange data. A rank's work is a generator: it yields requests and is sent the result of each.

Requests hold flat contiguous arrays. A `group` lists global ranks in the order of their pieces, and counts are elements
per member. Every result is fresh memory on the receiving rank's own device.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from cuda_kernels.backend import Array, Backend

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class AllReduce:
    """Gives every member the same elementwise "sum", "max" or "min"."""

    group: tuple[int, ...]
    data: Array
    how: str


@dataclass(frozen=True, eq=False)
class AllGather:
    """Gives the members' pieces, joined."""

    group: tuple[int, ...]
    data: Array
    counts: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class ReduceScatter:
    """Gives this rank's piece of the sum."""

    group: tuple[int, ...]
    data: Array
    counts: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class AllToAll:
    """Gives the pieces that the members addressed to this rank, joined."""

    group: tuple[int, ...]
    data: Array
    send_counts: tuple[int, ...]
    receive_counts: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Send:
    """Never blocks, and the sender may change `data` afterwards. Messages with one peer and tag arrive in order."""

    peer: int
    tag: Hashable
    data: Array


@dataclass(frozen=True, eq=False)
class Receive:
    peer: int
    tag: Hashable
    count: int
    dtype: np.dtype[Any]


Collective: TypeAlias = AllReduce | AllGather | ReduceScatter | AllToAll
Request: TypeAlias = Collective | Send | Receive
RankWork: TypeAlias = Generator[Request, Array | None, T]


class TransportError(RuntimeError):
    """The ranks' requests do not fit together."""


class Transport(Protocol):
    @property
    def backends(self) -> Mapping[int, Backend]:
        """The ranks hosted in this process."""

    def run(self, work: Mapping[int, RankWork[T]]) -> dict[int, T]:
        """Run each rank's work to its end, and give what it returned."""


class LocalTransport:
    """All ranks in this process, taking turns. They may share a device. `traffic` counts the requests by kind."""

    def __init__(self, backends: Mapping[int, Backend]) -> None:
        self.backends = backends
        self.traffic: Counter[str] = Counter()

    def run(self, work: Mapping[int, RankWork[T]]) -> dict[int, T]:
        exchange = _Exchange({rank: self.backends[rank] for rank in work})
        results: dict[int, T] = {}
        try:
            while exchange.ready:
                rank = next(iter(exchange.ready))
                try:
                    with self.backends[rank].activate():
                        request = work[rank].send(exchange.ready.pop(rank))
                except StopIteration as finished:
                    results[rank] = finished.value
                    continue
                except Exception as error:
                    error.add_note(f"Raised on rank {rank}.")
                    raise
                exchange.post(rank, request)
                self.traffic[type(request).__name__] += 1
                del request  # or its data would stay alive while the next rank runs
        finally:
            for rank, generator in work.items():
                with self.backends[rank].activate():
                    generator.close()
        exchange.check_finished()
        return {rank: results[rank] for rank in work}


class _Exchange:
    """Matches the requests of one run. `ready` holds the ranks that can go on, and the result for each."""

    def __init__(self, backends: Mapping[int, Backend]) -> None:
        self.ready: dict[int, Array | None] = dict.fromkeys(backends)
        self._backends = backends
        self._receiving: dict[int, Receive] = {}
        self._gathering: defaultdict[tuple[int, ...], dict[int, Collective]] = defaultdict(dict)
        self._mail: defaultdict[tuple[int, int, Hashable], deque[Array]] = defaultdict(deque)

    def post(self, rank: int, request: Request) -> None:
        _check_request(rank, request, self._backends)
        if isinstance(request, Send):
            self._mail[rank, request.peer, request.tag].append(self._backends[request.peer].from_host(request.data))
            self._deliver(request.peer)
            self.ready[rank] = None
        elif isinstance(request, Receive):
            self._receiving[rank] = request
            self._deliver(rank)
        else:
            group = tuple(request.group)
            self._gathering[group][rank] = request
            if len(self._gathering[group]) == len(group):
                arrived = self._gathering.pop(group)
                requests = [arrived[member] for member in group]
                _check_agreement(requests)
                self.ready.update(zip(group, _serve(requests, [self._backends[m] for m in group]), strict=True))

    def _deliver(self, rank: int) -> None:
        request = self._receiving.get(rank)
        if request is None or not (messages := self._mail[request.peer, rank, request.tag]):
            return
        data = messages.popleft()
        if (data.size, data.dtype) != (request.count, request.dtype):
            sent = f"rank {request.peer} sent {data.size} {data.dtype}"
            raise TransportError(f"Mismatch: rank {rank} asks for {_describe(request)}, but {sent}.")
        del self._receiving[rank]
        self.ready[rank] = data

    def check_finished(self) -> None:
        waiting: dict[int, Request] = dict(self._receiving)
        for arrived in self._gathering.values():
            waiting.update(arrived)
        if waiting:
            lines = [f"rank {rank} waits in {_describe(waiting[rank])}" for rank in sorted(waiting)]
            lines += [f"rank {rank} has finished" for rank in self._backends if rank not in waiting]
            raise TransportError("\n  ".join(["Deadlock:", *lines]))
        for (sender, receiver, tag), messages in self._mail.items():
            if messages:
                raise TransportError(f"Rank {receiver} never received what rank {sender} sent with the tag {tag!r}.")


def _describe(request: Request) -> str:
    fields = (
        f"{name}={value.dtype}{list(value.shape)}" if name == "data" else f"{name}={value}"
        for name, value in vars(request).items()
    )
    return f"{type(request).__name__}({', '.join(fields)})"


def _check_request(rank: int, request: Request, running: Mapping[int, Backend]) -> None:
    if fault := _fault(rank, request, running):
        raise TransportError(f"Rank {rank} asks for {_describe(request)}, but {fault}.")


def _fault(rank: int, request: Request, running: Mapping[int, Backend]) -> str | None:
    others = (request.peer,) if isinstance(request, Send | Receive) else request.group
    if absent := [other for other in others if other not in running]:
        return f"rank {absent[0]} is not running"
    if not isinstance(request, Receive) and (request.data.ndim != 1 or not request.data.flags.c_contiguous):
        return "its data is not flat and contiguous"
    if isinstance(request, Send | Receive):
        return None
    if rank not in others or len(set(others)) != len(others):
        return "a group must hold the rank that asks, and no rank twice"
    if isinstance(request, AllReduce):
        return None
    lists = (request.send_counts, request.receive_counts) if isinstance(request, AllToAll) else (request.counts,)
    if any(len(counts) != len(others) or min(counts) < 0 for counts in lists):
        return "each member needs one count, of zero or more"
    expected = lists[0][others.index(rank)] if isinstance(request, AllGather) else sum(lists[0])
    return None if request.data.size == expected else f"its counts call for {expected} elements"


def _check_agreement(requests: Sequence[Any]) -> None:
    def terms(request: Collective) -> tuple[object, ...]:
        if isinstance(request, AllReduce):
            return request.how, request.data.size
        return () if isinstance(request, AllToAll) else tuple(request.counts)

    agreed = len({(type(request), request.data.dtype, terms(request)) for request in requests}) == 1
    if agreed and isinstance(requests[0], AllToAll):
        sent_to_each = zip(*(request.send_counts for request in requests), strict=True)
        agreed = list(sent_to_each) == [tuple(request.receive_counts) for request in requests]
    if not agreed:
        lines = (f"rank {rank} asks for {_describe(r)}" for rank, r in zip(requests[0].group, requests, strict=True))
        raise TransportError("\n  ".join(["Mismatch:", *lines]))


def _serve(requests: Sequence[Any], backends: Sequence[Backend]) -> list[Array]:
    """Each member's result of a collective."""
    first, data = requests[0], [request.data for request in requests]
    if isinstance(first, ReduceScatter):
        return [
            _combine(backend, [array[piece] for array in data], backends, "sum")
            for backend, piece in zip(backends, _slices(first.counts), strict=True)
        ]
    if isinstance(first, AllToAll):
        outgoing = [[request.data[piece] for piece in _slices(request.send_counts)] for request in requests]
        return [_join(backend, [pieces[member] for pieces in outgoing]) for member, backend in enumerate(backends)]
    if isinstance(first, AllReduce):
        result = _combine(backends[0], data, backends, first.how)
    else:
        result = _join(backends[0], data)
    return [result, *(backend.from_host(result) for backend in backends[1:])]


def _slices(counts: Sequence[int]) -> list[slice]:
    return [slice(end - count, end) for count, end in zip(counts, accumulate(counts), strict=True)]


def _combine(backend: Backend, shards: Sequence[Array], owners: Sequence[Backend], how: str) -> Array:
    local = [
        shard if owner.index == backend.index else backend.from_host(shard)
        for shard, owner in zip(shards, owners, strict=True)
    ]
    with backend.activate():
        return backend.kernels["combine"](*local, how=how)


def _join(backend: Backend, pieces: Sequence[Array]) -> Array:
    counts = [piece.size for piece in pieces]
    with backend.activate():
        joined = backend.xp.empty(sum(counts), pieces[0].dtype)
    for piece, place in zip(pieces, _slices(counts), strict=True):
        backend.copy(joined[place], piece)
    return joined
