"""Keeps one rank in touch with the manager, from threads of its own, whatever the rank itself is stuck in."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from queue import SimpleQueue
from threading import Event, Thread
from time import monotonic

from mesh.groups.client import GroupClient
from mesh.groups.health import Pulse, Verdict
from mesh.groups.manager import GroupError

PULSE_SECONDS = 0.1


class Watchdog:
    """Sends what `pulse()` gives. If the job fails, a thread calls `on_failure` with the reason."""

    def __init__(self, client: GroupClient, pulse: Callable[[], Pulse], on_failure: Callable[[str], None]) -> None:
        self._client, self._pulse, self._on_failure = client, pulse, on_failure
        self._pulses: SimpleQueue[Pulse | None] = SimpleQueue()
        self._answered = monotonic()
        self._verdict, self._decided = Verdict(), Event()
        for target in (self._beat, self._listen):
            Thread(target=target, name="meshplan watchdog", daemon=True).start()

    def verdict(self) -> Verdict:
        """Waits until the job has finished or failed."""
        self._decided.wait()
        return self._verdict

    def _beat(self) -> None:
        timeout = self._client.timeout
        interval = min(PULSE_SECONDS, timeout / 10)
        while True:
            pulse = self._pulse()
            self._pulses.put(pulse)
            # A manager that answers a thousand ranks hears from each less often.
            if self._decided.wait(interval * max(1, min(pulse.size / 32, timeout))):
                break
            if monotonic() - self._answered > timeout:
                self._decide(Verdict(f"Timed out after {timeout:g} s: rank 0 stopped responding."))
                break
        self._pulses.put(None)

    def _listen(self) -> None:
        verdict = Verdict()
        try:
            with closing(self._client.watch(iter(self._pulses.get, None))) as verdicts:
                for verdict in verdicts:
                    self._answered = monotonic()
                    if verdict != Verdict():
                        break
        except GroupError:
            verdict = Verdict("Rank 0 died: it was killed, it crashed, or its host cannot be reached.")
        self._decide(verdict)

    def _decide(self, verdict: Verdict) -> None:
        if not self._decided.is_set():
            self._verdict = verdict
            if verdict.failure:
                self._on_failure(verdict.failure)
            self._decided.set()
