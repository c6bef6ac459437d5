"""A GroupManager's methods over gRPC."""

from __future__ import annotations

import hmac
import ipaddress
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from threading import Condition, Thread
from typing import Any

os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or it logs every connection that closes

import grpc

from mesh.checks import whole_number
from mesh.errors import InputError
from mesh.groups import groups_pb2 as wire
from mesh.groups.health import Pulse, Verdict
from mesh.groups.manager import GroupError, GroupManager, Meeting

_SERVICE, _TOKEN = "meshplan.Groups", "token-bin"
_MESSAGES: dict[str, tuple[Any, Any]] = {
    "Meet": (wire.Arrival, wire.Meeting),
    "Put": (wire.Entry, wire.Entry),
    "Get": (wire.Entry, wire.Entry),
    "Watch": (wire.Pulse, wire.Verdict),
}
_CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),  # a proxy meant for the web must not see the token
    ("grpc.initial_reconnect_backoff_ms", 50),  # the manager may start after its callers
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.max_receive_message_length", 2**27),
]
_ANSWER_SECONDS = 2.0  # allowed for an answer to travel, once the manager has given up a wait


def split_address(address: Any, what: str = "An address") -> tuple[str, int]:
    host, _, port = address.rpartition(":") if isinstance(address, str) else ("", "", "")
    if not (host and port.isdecimal() and len(port) < 6 and 0 < int(port) < 2**16):
        raise InputError(f"{what} must be a host and a port, such as node0:29501, not {address!r}.")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class _DaemonThreads(Executor):
    """A thread for each call. A pool would fill up with calls that wait for more, and would hold up Python's exit."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        future: Future[Any] = Future()
        Thread(target=lambda: future.set_result(function(*arguments, **options)), daemon=True).start()
        return future


class Server:
    def __init__(self, manager: GroupManager, host: str, port: int, token: str | None) -> None:
        if not token and not is_loopback(host):
            raise InputError(f"Other hosts could reach {host!r}. Give a token, or listen on 127.0.0.1.")
        wanted = join_address(host, whole_number(port, "The port", 0, 65535))
        self._manager, self._token = manager, (token or "").encode()
        self._calls, self._call_ended = 0, Condition()
        handlers = {}
        for name, method in {"Meet": self._meet, "Put": self._put, "Get": self._get, "Watch": self._watch}.items():
            kind: Any = (
                grpc.stream_stream_rpc_method_handler if name == "Watch" else grpc.unary_unary_rpc_method_handler
            )
            handlers[name] = kind(method, _MESSAGES[name][0].FromString, _MESSAGES[name][1].SerializeToString)
        threads: Any = _DaemonThreads()
        service = grpc.method_handlers_generic_handler(_SERVICE, handlers)
        self._server = grpc.server(threads, [service], options=[("grpc.so_reuseport", 0)])
        try:
            self.address = join_address(host, self._server.add_insecure_port(wanted))
        except RuntimeError as error:
            raise GroupError(f"Cannot listen on {wanted}: the port is taken, or the host is not this one.") from error
        self._server.start()

    def stop(self) -> None:
        # gRPC's own grace period needs a new thread, which Python refuses to start while it exits.
        with self._call_ended:
            self._call_ended.wait_for(lambda: not self._calls, _ANSWER_SECONDS)
        self._server.stop(None)

    def _count_calls(self, change: int) -> None:
        with self._call_ended:
            self._calls += change
            self._call_ended.notify_all()

    @contextmanager
    def _answering(self, context: grpc.ServicerContext) -> Iterator[None]:
        given = dict(context.invocation_metadata()).get(_TOKEN, b"")
        if self._token and not (isinstance(given, bytes) and hmac.compare_digest(given, self._token)):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "The manager refused this caller's token.")
        if context.add_callback(lambda: self._count_calls(-1)):
            self._count_calls(1)
        try:
            yield
        except GroupError as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    def _meet(self, arrival: wire.Arrival, context: grpc.ServicerContext) -> wire.Meeting:
        with self._answering(context):
            meeting = self._manager.meet(arrival.key, arrival.size, arrival.rank, arrival.value, arrival.timeout)
            return wire.Meeting(**meeting._asdict())

    def _put(self, entry: wire.Entry, context: grpc.ServicerContext) -> wire.Entry:
        with self._answering(context):
            self._manager.put(entry.key, entry.value)
            return wire.Entry()

    def _get(self, entry: wire.Entry, context: grpc.ServicerContext) -> wire.Entry:
        with self._answering(context):
            return wire.Entry(value=self._manager.get(entry.key, entry.timeout))

    def _watch(self, pulses: Iterable[wire.Pulse], context: grpc.ServicerContext) -> Iterator[wire.Verdict]:
        with self._answering(context):
            for verdict in self._manager.watch(Pulse(*_fields(pulse, Pulse._fields)) for pulse in pulses):
                yield wire.Verdict(**verdict._asdict())


class RemoteManager:
    def __init__(self, address: str, token: str | None, timeout: float) -> None:
        self.address, self._timeout = join_address(*split_address(address)), timeout
        self._metadata = ((_TOKEN, (token or "").encode()),)
        self._channel = grpc.insecure_channel(self.address, _CHANNEL_OPTIONS)
        self._has_answered = False

    def close(self) -> None:
        self._channel.close()

    def meet(self, key: str, size: int, rank: int, value: bytes, timeout: float) -> Meeting:
        answer = self._call("Meet", wire.Arrival(key=key, size=size, rank=rank, value=value, timeout=timeout))
        return Meeting(list(answer.ranks), list(answer.values), answer.position)

    def put(self, key: str, value: bytes) -> None:
        self._call("Put", wire.Entry(key=key, value=value))

    def get(self, key: str, timeout: float) -> bytes:
        return bytes(self._call("Get", wire.Entry(key=key, timeout=timeout)).value)

    def watch(self, pulses: Iterable[Pulse]) -> Generator[Verdict, None, None]:
        method = self._method("Watch", self._channel.stream_stream)
        call = method((wire.Pulse(**pulse._asdict()) for pulse in pulses), metadata=self._metadata)
        try:
            with self._explaining():
                for verdict in call:
                    yield Verdict(*_fields(verdict, Verdict._fields))
        finally:
            call.cancel()

    def _method(self, name: str, kind: Any) -> Any:
        return kind(f"/{_SERVICE}/{name}", _MESSAGES[name][0].SerializeToString, _MESSAGES[name][1].FromString)

    def _call(self, name: str, request: Any) -> Any:
        """Only the first call waits for the manager to start. After that, a manager that is not there has gone."""
        method, limit = self._method(name, self._channel.unary_unary), self._timeout + _ANSWER_SECONDS
        with self._explaining():
            answer = method(request, limit, self._metadata, wait_for_ready=not self._has_answered)
        self._has_answered = True
        return answer

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            if error.code() in (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.UNAUTHENTICATED):
                raise GroupError(error.details()) from None
            is_late = error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
            what = f"did not answer within {self._timeout:g} s" if is_late else "has gone"
            raise GroupError(f"The group manager at {self.address}, which rank 0 runs, {what}.") from None


def _fields(message: Any, names: Iterable[str]) -> list[Any]:
    return [getattr(message, name) for name in names]
