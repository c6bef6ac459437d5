"""One suite for all transports. `tests/gpu/test_nccl.py` runs it on real NCCL."""

import inspect
import threading
import time

import numpy as np
import pytest

from cuda_kernels.transport import AllReduce, LocalTransport, Receive, Send, Start, TransportError, Wait
from cuda_kernels.transport.process import SMALL_BYTES
from support import fake_nccl
from support.conformance import CASES, RANKS, run_case
from support.fake_nccl import on_fake_nccl
from support.launching import PROGRAM, mpiexec, run
from support.running import not_emulated

X = np.ones(2, np.float32)


@not_emulated
@pytest.mark.parametrize("case", CASES)
def test_in_process(open_backends, case):
    run_case(case, LocalTransport(dict(enumerate(open_backends(RANKS)))))


def test_mpi():
    done = run([*mpiexec(RANKS), *PROGRAM, "conform", "cpu"])
    assert (done.returncode, done.stdout.split()) == (0, list(CASES)), done.stderr


@pytest.mark.parametrize("blocking", [False, True])
def test_nccl_transport_on_a_fake(blocking):
    on_fake_nccl(RANKS, lambda transport: [run_case(case, transport) for case in CASES], blocking)


def test_small_neighbours_share_a_call_and_large_ones_do_not():
    def work():
        arrays = [X, X, np.ones(SMALL_BYTES, np.float32), X, X.astype(np.int64)]
        results = yield Wait((yield Start(tuple(AllReduce((0, 1), array, "sum") for array in arrays))))
        assert [result.sum() for result in results] == [2 * array.size for array in arrays]

    def count_calls(transport):
        transport.run({transport.rank: work()})
        return transport.calls

    assert on_fake_nccl(2, count_calls) == [3, 3]


def test_the_fake_deadlocks_as_nccl_would(monkeypatch):
    def work(peer):
        yield Send(peer, "t", X)
        yield Receive(peer, "t", 2, X.dtype)

    monkeypatch.setattr(fake_nccl, "PATIENCE", 0.2)
    with pytest.raises(Exception, match="Deadlock|did not arrive"):
        on_fake_nccl(2, lambda transport: transport.run({transport.rank: work(1 - transport.rank)}), blocking=True)


def test_a_call_that_the_device_has_not_finished_counts_as_waiting():
    def work(transport):
        if transport.rank:
            yield Receive(0, "first", 2, X.dtype)
            ticket = yield Start((Receive(0, "second", 2, X.dtype),))
            transport._groups.timeout = 0.01
            time.sleep(0.02)
            waited = transport.waited()
            looked.set()
            yield Wait(ticket)
            return waited
        yield Send(1, "first", X)
        looked.wait(10)
        yield Send(1, "second", X)
        return 0

    looked = threading.Event()
    assert on_fake_nccl(2, lambda transport: transport.run({transport.rank: work(transport)}))[1][1] >= 0.02


def test_a_run_that_was_cut_short_ends_the_transport():
    def work():
        yield Start((AllReduce((0,), X, "sum"),))

    def run_twice(transport):
        for message in ("without waiting", "cannot go on"):
            with pytest.raises(TransportError, match=message):
                transport.run({0: work()})

    on_fake_nccl(1, run_twice)


def test_the_fake_has_cupys_signatures():
    nccl = pytest.importorskip("cupy_backends.cuda.libs.nccl", reason="needs libnccl", exc_type=ImportError)
    assert {name: getattr(nccl, name) for name in fake_nccl.CONSTANTS} == fake_nccl.CONSTANTS
    for name, method in vars(fake_nccl.Communicator).items():
        if not name.startswith("_"):
            real = getattr(nccl.NcclCommunicator, name).__doc__.partition("(")[2].partition(")")[0]
            assert [part.split()[-1] for part in real.split(",")] == list(inspect.signature(method).parameters)
