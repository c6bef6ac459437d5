"""Work that goes on beside a rank's compute: collectives started in buckets, and what follows from their results.

Every decision rests on the order of the instructions and on sizes that a stage's ranks share, so they all make the
same calls at the same points.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from cuda_kernels import Array
from cuda_kernels.transport import RankWork, Start, Wait
from strategy.lowering.ordering import PRESSING_BUCKETS
from strategy.stack import OURS

BUCKET_BYTES = OURS.bucket_bytes  # requests gather until they move this much, or until a result is needed


class Future:
    """A value that the background has yet to make."""

    __slots__ = ("followers", "is_ready", "value")

    def __init__(self) -> None:
        self.value: Array = None
        self.is_ready = False
        self.followers: list[tuple[Errand, Future]] = []


class Errand(NamedTuple):
    work: Callable[[Array], Generator[Any, Any, Array]]  # yields collectives
    size: int = 0  # bytes
    frees_memory: bool = False  # so it should end soon, even if nothing needs its result


class _Entry(NamedTuple):
    errand: Errand
    work: Generator[Any, Any, Array]
    request: Any
    future: Future


class Background:
    def __init__(self) -> None:
        self._queued: list[_Entry] = []
        self._queued_bytes = 0
        self._in_flight: deque[tuple[object, list[_Entry]]] = deque()

    def after(self, source: Array | Future, errand: Errand) -> Future:
        """The errand's result for `source`. Local work is done as soon as it can be, and collectives are queued."""
        future = Future()
        if isinstance(source, Future) and not source.is_ready:
            source.followers.append((errand, future))
        else:
            self._advance(errand, errand.work(source.value if isinstance(source, Future) else source), None, future)
        return future

    def fulfil(self, future: Future, value: Array) -> None:
        future.value, future.is_ready = value, True
        followers, future.followers = future.followers, []
        for errand, result in followers:
            self._advance(errand, errand.work(value), None, result)

    def keep_going(self) -> RankWork[None]:
        """Starts the bucket if it is full."""
        while self._queued_bytes >= BUCKET_BYTES:
            yield from self._start()
            while sum(_is_pressing(entries) for _, entries in self._in_flight) > PRESSING_BUCKETS:
                yield from self._wait()

    def result(self, future: Future) -> RankWork[Array]:
        while not future.is_ready:
            yield from self._start()
            yield from self._wait()
        return future.value

    def finish(self) -> RankWork[None]:
        while self._queued or self._in_flight:
            yield from self._start()
            yield from self._wait()

    def _advance(self, errand: Errand, work: Generator[Any, Any, Array], answer: Array, future: Future) -> None:
        try:
            self._queued.append(_Entry(errand, work, work.send(answer), future))
            self._queued_bytes += errand.size
        except StopIteration as finished:
            self.fulfil(future, finished.value)

    def _start(self) -> RankWork[None]:
        if self._queued:
            entries, self._queued, self._queued_bytes = self._queued, [], 0
            self._in_flight.append(((yield Start(tuple(entry.request for entry in entries))), entries))

    def _wait(self) -> RankWork[None]:
        ticket, entries = self._in_flight.popleft()
        results = yield Wait(ticket)
        for entry, result in zip(entries, results, strict=True):
            self._advance(entry.errand, entry.work, result, entry.future)
        results.clear()  # the transport holds on to this list until the rank's next request


def _is_pressing(entries: list[_Entry]) -> bool:
    return any(entry.errand.frees_memory or entry.future.followers for entry in entries)
