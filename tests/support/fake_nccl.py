"""The part of `cupy.cuda` that the NCCL transport uses, for ranks that are threads with NumPy memory.

As in NCCL there are no tags, a send ends only with its receive, a stream runs its calls in order, and making a
communicator waits for all members. The host thread is the compute stream. Other streams run as late as they can, so
results that are read too early are poison. With `blocking`, every call holds up the host, as first calls really do.
"""

import ctypes
import os
import threading
import weakref
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16

from cuda_kernels import launch, open_backend
from cuda_kernels.transport.nccl import NcclTransport
from mesh import GroupClient, GroupManager

PATIENCE = 30
# By their numbers in nccl.h.
DTYPES = [np.dtype(one) for one in ("i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", bfloat16)]
OPERATIONS = {"SUM": 0, "MAX": 2, "MIN": 3}
CONSTANTS = {f"NCCL_{name}": code for name, code in OPERATIONS.items()}
CONSTANTS |= {f"NCCL_{dtype.name.upper()}": code for code, dtype in enumerate(DTYPES)}


def on_fake_nccl(size, function, blocking=False):
    """Calls `function(transport)` on each rank, and gives the results."""
    world, manager = World(size), GroupManager()

    def rank_main(rank):
        groups = GroupClient(manager, timeout=PATIENCE)
        transport = NcclTransport(rank, size, open_backend("cpu"), groups, Cuda(world, blocking))
        try:
            result = function(transport)
            transport.close()
        except BaseException as error:
            world.fail(error)
            raise
        assert transport.waited() == 0
        return result

    with launch.standing_in(world), ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(rank_main, rank) for rank in range(size)]
    if world.failure:
        raise world.failure
    return [future.result() for future in futures]


class Call(NamedTuple):
    terms: tuple  # on which all members must agree
    source: tuple | None  # a pointer and a count
    target: tuple | None
    dtype: np.dtype
    batch: "Batch"


class Batch:
    """The calls between groupStart and groupEnd, which run at once."""

    def __init__(self):
        self.open_calls, self.stream = 0, None

    def is_running(self):
        return bool(self.stream.queue) and self.stream.queue[0] is self


class World:
    def __init__(self, size):
        self.changed, self.failure = threading.Condition(), None
        self.owners = {}  # of the pointers that were handed out
        self.members = defaultdict(set)
        self.channels = defaultdict(lambda: defaultdict(deque))  # calls, by channel and by end

    def address(self, array):
        assert array.flags.c_contiguous
        self.owners[array.ctypes.data] = weakref.ref(array if array.base is None else array.base)
        return array.ctypes.data

    def memory(self, pointer, count, dtype):
        owner = self.owners[pointer]()
        assert owner is not None, "Memory was freed before NCCL was done with it."
        assert pointer + count * dtype.itemsize <= owner.ctypes.data + owner.nbytes
        return np.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(pointer), dtype)

    def fail(self, error):
        with self.changed:
            self.failure = self.failure or error
            self.changed.notify_all()

    def wait(self, is_done):
        with self.changed:
            while not is_done():
                assert not self.failure, "Another rank failed."
                if self.progress():
                    self.changed.notify_all()
                else:
                    assert self.changed.wait(PATIENCE), "Deadlock."

    def progress(self):
        for (_, size, _), ends in self.channels.items():
            if len(ends) == size and all(calls and calls[0].batch.is_running() for calls in ends.values()):
                calls = [ends[end].popleft() for end in range(size)]
                self.execute(calls)
                for call in calls:
                    call.batch.open_calls -= 1
                    if not call.batch.open_calls:
                        call.batch.stream.queue.popleft()
                return True
        return False

    def execute(self, calls):
        assert len({(call.terms, call.dtype) for call in calls}) == 1, [call.terms for call in calls]
        (kind, _, operation, _), dtype = calls[0].terms, calls[0].dtype
        sources = [self.memory(*call.source, dtype) for call in calls if call.source]
        if operation is None:
            result = np.concatenate(sources)
        else:
            result = {0: np.add, 2: np.maximum, 3: np.minimum}[operation].reduce(sources)
        results = np.split(result, len(calls)) if kind == "reduceScatter" else [result] * len(calls)
        for call, own in zip(calls, results, strict=True):
            if call.target:
                self.memory(*call.target, dtype)[...] = own


class Event:
    def __init__(self, *, disable_timing):
        self.stream = self.batch = None

    @property
    def done(self):
        return self.batch is None or not self.batch.open_calls


class Stream:
    def __init__(self, cuda):
        self.cuda, self.queue, self.ptr, self.follows_compute = cuda, deque(), len(cuda.streams), False
        cuda.streams.append(self)

    def record(self, event):
        with self.cuda.world.changed:
            event.stream, event.batch = self, self.queue[-1] if self.queue else None
        return event

    def wait_event(self, event):
        if self.ptr:
            self.follows_compute = not event.stream.ptr
        else:
            self.cuda.world.wait(lambda: event.done)


class Cuda:
    """One rank's `cupy.cuda`."""

    Event = Event

    def __init__(self, world, blocking):
        self.world, self.blocking, self.streams, self.batch, self.calls = world, blocking, [], None, []
        Stream(self)
        self.nccl = SimpleNamespace(
            NcclCommunicator=lambda *arguments: Communicator(self, *arguments),
            NcclError=OSError,
            get_unique_id=lambda: os.urandom(128),
            groupStart=self.start_group,
            groupEnd=self.end_group,
            **CONSTANTS,
        )

    def Stream(self, *, non_blocking):
        assert non_blocking
        return Stream(self)

    def get_current_stream(self):
        return self.streams[0]

    def start_group(self):
        self.batch, self.calls = Batch(), []

    def end_group(self):
        batch, self.batch = self.batch, None
        if not self.calls:
            return
        stream = batch.stream
        assert stream.follows_compute or not stream.ptr, "A stream may run ahead of the compute that feeds it."
        with self.world.changed:
            stream.follows_compute, batch.open_calls = False, len(self.calls)
            stream.queue.append(batch)
            for channel, end, call in self.calls:
                self.world.channels[channel][end].append(call)
            self.world.changed.notify_all()
        if self.blocking or not stream.ptr:
            self.world.wait(lambda: not batch.open_calls)


class Communicator:
    """The methods have the parameters of CuPy's."""

    def __init__(self, cuda, ndev, commId, rank):
        assert isinstance(commId, bytes) and len(commId) == 128
        self.cuda, self.size, self.identity, self.rank, self.stream = cuda, ndev, commId, rank, None
        with cuda.world.changed:
            cuda.world.members[commId].add(rank)
            cuda.world.changed.notify_all()
        cuda.world.wait(lambda: cuda.world.members[commId] == set(range(ndev)))

    def _add(self, terms, source, target, datatype, stream, ends=None):
        assert all(type(number) is int for number in (*(source or ()), *(target or ()), datatype, stream))
        assert terms[1] > 0 and self.stream in (None, stream), "A communicator serves one stream."
        cuda, self.stream = self.cuda, stream
        cuda.batch.stream = cuda.streams[stream]
        if target:
            cuda.world.memory(*target, DTYPES[datatype]).view(np.uint8).fill(0xFF)
        channel = (self.identity, 2 if ends else self.size, ends)
        end = int(source is None) if ends else self.rank
        cuda.calls.append((channel, end, Call(terms, source, target, DTYPES[datatype], cuda.batch)))

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        self._add(("allReduce", count, op, None), (sendbuf, count), (recvbuf, count), datatype, stream)

    def reduce(self, sendbuf, recvbuf, count, datatype, op, root, stream):
        target = (recvbuf, count) if root == self.rank else None
        self._add(("reduce", count, op, root), (sendbuf, count), target, datatype, stream)

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        source = (sendbuf, recvcount * self.size)
        self._add(("reduceScatter", recvcount, op, None), source, (recvbuf, recvcount), datatype, stream)

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        source = (sendbuff, count) if root == self.rank else None
        self._add(("broadcast", count, None, root), source, (recvbuff, count), datatype, stream)

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        self._add(("allGather", count, None, None), (sendbuf, count), (recvbuf, count * self.size), datatype, stream)

    def send(self, sendbuf, count, datatype, peer, stream):
        self._add(("message", count, None, None), (sendbuf, count), None, datatype, stream, (self.rank, peer))

    def recv(self, recvbuf, count, datatype, peer, stream):
        self._add(("message", count, None, None), None, (recvbuf, count), datatype, stream, (peer, self.rank))

    def destroy(self):
        assert not any(stream.queue for stream in self.cuda.streams)
