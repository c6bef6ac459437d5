"""The meeting point of a job's ranks. It knows keys and bytes; `GroupClient` gives them meaning."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from threading import Condition, Event
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from mesh.groups.health import Health, Pulse, Verdict, name_ranks

if TYPE_CHECKING:
    from mesh.groups.network import Server


class GroupError(RuntimeError):
    """Ranks did not arrive in time, or disagree about their group."""


class Meeting(NamedTuple):
    """What each caller brought, in the order of arrival."""

    ranks: list[int]
    values: list[bytes]
    position: int  # of the caller


@dataclass
class _Round:
    size: int
    ranks: list[int] = field(default_factory=list)
    values: list[bytes] = field(default_factory=list)
    failure: str = ""
    ended: Event = field(default_factory=Event)

    def objection(self, size: int, rank: int) -> str:
        if size != self.size:
            return f"rank {rank} gives the size {size}, but {name_ranks(self.ranks)} gave {self.size}"
        return f"two callers claim rank {rank}" if rank >= 0 and rank in self.ranks else ""

    def absentees(self) -> str:
        if -1 in self.ranks:
            return f"{self.size - len(self.ranks)} of {self.size} callers"
        return name_ranks(set(range(self.size)).difference(self.ranks))


class GroupManager:
    """Serves the `GroupClient`s of this process, and after `serve` those of others too. Any thread may call it."""

    def __init__(self) -> None:
        self._changed = Condition()
        self._rounds: dict[str, _Round] = {}
        self._values: dict[str, bytes] = {}
        self._health: Health | None = None
        self._server: Server | None = None

    def __enter__(self) -> GroupManager:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def address(self) -> str:
        return self._server.address if self._server else "local"

    def serve(self, host: str = "127.0.0.1", port: int = 0, token: str | None = None) -> str:
        """Listens over gRPC, and gives the address. Port 0 takes a free one. Any host but loopback needs a token."""
        from mesh.groups.network import Server

        if self._server:
            raise GroupError(f"This manager already listens on {self.address}.")
        self._server = Server(self, host, port, token)
        return self.address

    def close(self) -> None:
        """Stops listening, after a moment in which calls under way can get their answers."""
        if self._server:
            self._server.stop()
            self._server = None

    def meet(self, key: str, size: int, rank: int, value: bytes, timeout: float) -> Meeting:
        """Waits for `size` callers. If the round fails, it fails for all. Either way the key is then free again."""
        with self._changed:
            current = self._rounds.setdefault(key, _Round(size))
            position, objection = len(current.ranks), current.objection(size, rank)
            current.ranks.append(rank)
            current.values.append(value)
            if objection or len(current.ranks) == size:
                self._end(key, objection)
        if not current.ended.wait(timeout):
            with self._changed:
                if not current.ended.is_set():
                    self._end(key, f"{current.absentees()} did not arrive within {timeout:g} s")
        if current.failure:
            raise GroupError(f"At {key}, {current.failure}.")
        return Meeting(current.ranks, current.values, position)

    def _end(self, key: str, failure: str) -> None:
        ended = self._rounds.pop(key)
        ended.failure = failure
        ended.ended.set()

    def put(self, key: str, value: bytes) -> None:
        with self._changed:
            self._values[key] = value
            self._changed.notify_all()

    def get(self, key: str, timeout: float) -> bytes:
        with self._changed:
            if not self._changed.wait_for(lambda: key in self._values, timeout):
                raise GroupError(f"No rank set {key} within {timeout:g} s.")
            return self._values[key]

    def watch(self, pulses: Iterable[Pulse]) -> Generator[Verdict, None, None]:
        """Answers each of one rank's pulses. If they end before the job does, the rank has died."""
        pulse = None
        try:
            for pulse in pulses:
                with self._changed:
                    self._health = self._health or Health(pulse.size, pulse.timeout, monotonic())
                    verdict = self._health.hear(pulse, monotonic())
                yield verdict
        finally:
            with self._changed:
                if pulse and self._health:
                    self._health.lose(pulse.rank)
