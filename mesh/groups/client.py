"""What a rank asks of its group."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Generator, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from mesh.checks import MAX_DEVICES, real_number, whole_number, whole_numbers
from mesh.errors import InputError
from mesh.groups.health import Pulse, Verdict
from mesh.groups.manager import GroupError, GroupManager, Meeting

if TYPE_CHECKING:
    from mesh.groups.network import RemoteManager

DEFAULT_TIMEOUT, MAX_TIMEOUT = 600.0, 1e7
MAX_VALUE_BYTES = 2**20


class Registration(NamedTuple):
    group_hash: int
    rank: int
    root_rank: int  # -1 if no caller is the root


def checked_timeout(seconds: Any, what: str = "The timeout in seconds") -> float:
    return real_number(seconds, what, 0.01, MAX_TIMEOUT)


class GroupClient:
    """Talks to a manager of this process, or to the one at a "host:port". Every wait ends after `timeout` seconds."""

    def __init__(
        self, manager: GroupManager | str, *, token: str | None = None, timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        self.timeout = checked_timeout(timeout)
        self._manager: GroupManager | RemoteManager
        if isinstance(manager, GroupManager):
            self._manager = manager
        else:
            from mesh.groups import network

            self._manager = network.RemoteManager(manager, token, self.timeout)

    def __enter__(self) -> GroupClient:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not isinstance(self._manager, GroupManager):
            self._manager.close()

    @property
    def address(self) -> str:
        """The manager's, or "local" for one that does not listen."""
        return self._manager.address

    def register(self, key: str, size: int, is_root: bool, rank: int, device_hash: int) -> Registration:
        """Waits for `size` callers. If any gives rank -1, ranks follow the order of the device hashes."""
        own = [bool(is_root), whole_number(device_hash, "A device hash", 0, 2**64 - 1)]
        meeting = self._meet(f"the registration {key!r}", size, rank, json.dumps(own).encode(), least_rank=-1)
        are_roots, hashes = zip(*map(json.loads, meeting.values), strict=True)
        callers = sorted(range(size), key=(hashes if -1 in meeting.ranks else meeting.ranks).__getitem__)
        roots = [place for place, caller in enumerate(callers) if are_roots[caller]]
        if len(roots) > 1:
            raise GroupError(f"At the registration {key!r}, ranks {roots[0]} and {roots[1]} both claim to be the root.")
        digest = hashlib.blake2b(json.dumps([hashes[caller] for caller in callers]).encode(), digest_size=8).digest()
        return Registration(int.from_bytes(digest), callers.index(meeting.position), roots[0] if roots else -1)

    def broadcast(self, key: str, size: int, rank: int, root: int, value: bytes = b"") -> bytes:
        """The root's `value`, such as an NCCL id."""
        root = whole_number(root, "The root", 0, _checked_size(size) - 1)
        if not isinstance(value, bytes) or len(value) > MAX_VALUE_BYTES:
            raise InputError(f"A broadcast takes at most {MAX_VALUE_BYTES:,} bytes, in a bytes object.")
        meeting = self._meet(f"the broadcast {key!r}", size, rank, root.to_bytes(4) + (value if rank == root else b""))
        roots = sorted({int.from_bytes(given[:4]) for given in meeting.values})
        if len(roots) > 1:
            raise GroupError(f"At the broadcast {key!r}, the ranks disagree about the root: {roots}.")
        return meeting.values[meeting.ranks.index(root)][4:]

    def broadcast_address(
        self, key: str, size: int, rank: int, root: int, host: str = "", port: int = 0
    ) -> tuple[str, int]:
        """The `host` and `port` that the root gave."""
        own = json.dumps([str(host), whole_number(port, "The port", 0, 65535)]).encode()
        host, port = json.loads(self.broadcast(key, size, rank, root, own))
        return host, port

    def set_output_shape(self, key: str, shape: Sequence[int]) -> None:
        self._manager.put(f"the shape {key!r}", json.dumps(whole_numbers(shape, "a dimension", 0)).encode())

    def get_output_shape(self, key: str) -> tuple[int, ...]:
        """Waits until the shape is set."""
        return tuple(json.loads(self._manager.get(f"the shape {key!r}", self.timeout)))

    def barrier(self, size: int, rank: int) -> int:
        return len(self._meet("the barrier", size, rank, b"").ranks)

    def watch(self, pulses: Iterable[Pulse]) -> Generator[Verdict, None, None]:
        """A verdict on the job for each of this rank's pulses."""
        return self._manager.watch(pulses)

    def _meet(self, key: str, size: int, rank: int, value: bytes, least_rank: int = 0) -> Meeting:
        size = _checked_size(size)
        return self._manager.meet(key, size, whole_number(rank, "The rank", least_rank, size - 1), value, self.timeout)


def _checked_size(size: Any) -> int:
    return whole_number(size, "The size of a group", 1, MAX_DEVICES)
