"""Decides from the ranks' pulses whether a job has failed, and which rank is to blame."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

# Ranks that stop with an error have this long to be joined by the others, as they are when all were given bad input.
ERROR_GRACE_SECONDS = 3.0
_NAMED_RANKS = 16


class Pulse(NamedTuple):
    """What a rank says of itself, several times a second."""

    rank: int
    size: int
    timeout: float
    rounds: int = 0  # begun so far. Every rank takes part in every round.
    waited: float = 0.0  # how long its current wait for other ranks has lasted
    left: bool = False
    error: str = ""  # such as "raised KeyError: 'x'"
    fatal: bool = False  # the other ranks cannot finish what they have begun


class Verdict(NamedTuple):
    failure: str = ""
    finished: bool = False  # all ranks have left, either all with an error or all without
    first_error: str = ""  # rank 0's, once finished


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 2" or "ranks 1, 3"."""
    ordered = sorted(ranks)
    more = f" and {len(ordered) - _NAMED_RANKS} more" if len(ordered) > _NAMED_RANKS else ""
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(map(str, ordered[:_NAMED_RANKS]))}{more}"


class Health:
    """The first verdict stands, so that every rank reports the cause rather than a consequence."""

    def __init__(self, size: int, timeout: float, now: float) -> None:
        self._timeout = timeout
        self._pulses = [Pulse(rank, size, timeout) for rank in range(size)]
        self._heard = [now] * size
        self._left: dict[int, float] = {}
        self.verdict = Verdict()

    def hear(self, pulse: Pulse, now: float) -> Verdict:
        self._pulses[pulse.rank], self._heard[pulse.rank] = pulse, now
        if pulse.left:
            self._left.setdefault(pulse.rank, now)
        if pulse.fatal:
            self._conclude(Verdict(f"Rank {pulse.rank} {pulse.error}"))
        elif pulse.rank == 0 or now - self._heard[0] > self._timeout:  # judging reads all pulses, so not for each
            self._conclude(self._judge(now))
        return self.verdict

    def lose(self, rank: int) -> None:
        self._conclude(Verdict(f"Rank {rank} died: it was killed, it crashed, or its host cannot be reached."))

    def _conclude(self, verdict: Verdict) -> None:
        if self.verdict == Verdict():
            self.verdict = verdict

    def _judge(self, now: float) -> Verdict:
        pulses, limit = self._pulses, f"{self._timeout:g} s"
        rounds, all_left = max(pulse.rounds for pulse in pulses), len(self._left) == len(pulses)
        if all_left and len({bool(pulse.error) for pulse in pulses}) == 1:
            return Verdict(finished=True, first_error=pulses[0].error)
        for rank, since in self._left.items():
            error, is_needed = pulses[rank].error, pulses[rank].rounds < rounds
            if error and (is_needed or all_left or now - since > min(ERROR_GRACE_SECONDS, self._timeout)):
                return Verdict(f"Rank {rank} {error}")
            if is_needed:
                return Verdict(f"Rank {rank} exited while the other ranks still had work for it.")
        waits = [now - self._left[pulse.rank] if pulse.left else pulse.waited for pulse in pulses]
        if max(*waits, now - min(self._heard)) <= self._timeout:
            return Verdict()
        if silent := [rank for rank, heard in enumerate(self._heard) if now - heard > self._timeout / 2]:
            return Verdict(f"Timed out after {limit}: {name_ranks(silent)} stopped responding.")
        if busy := [rank for rank, waited in enumerate(waits) if not waited]:
            return Verdict(f"Timed out after {limit}: the other ranks are waiting for {name_ranks(busy)}.")
        return Verdict(f"Timed out after {limit}: all ranks are waiting for each other. Check the network.")
