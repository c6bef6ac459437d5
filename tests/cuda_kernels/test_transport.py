import weakref

import numpy as np
import pytest

from cuda_kernels import open_backend
from cuda_kernels.transport import (
    AllGather,
    AllReduce,
    AllToAll,
    Broadcast,
    Gather,
    LocalTransport,
    Receive,
    ReduceScatter,
    Send,
    TransportError,
)
from support.emulator import emulated_backends
from support.emulator_memory import DeviceFault

FLOAT32 = np.dtype(np.float32)


def test_messages_are_buffered_and_matched_by_tag_in_order(open_backends):
    backends = dict(enumerate(open_backends(2)))

    def work(rank):
        x = backends[rank].from_host(np.array([rank + 1], FLOAT32))
        for tag in ("a", ("b", 1), "a"):
            yield Send(1 - rank, tag, x)
            backends[rank].kernels["accumulate"](x, x)
        received = []
        for tag in (("b", 1), "a", "a"):
            received += backends[rank].to_host((yield Receive(1 - rank, tag, 1, FLOAT32))).tolist()
        return received

    assert LocalTransport(backends).run({0: work(0), 1: work(1)}) == {0: [4, 2, 8], 1: [2, 1, 4]}


def run_on_cpu(*work):
    return LocalTransport({rank: open_backend("cpu") for rank in range(len(work))}).run(dict(enumerate(work)))


def asking(*requests):
    for request in requests:  # noqa: UP028, since a tuple's iterator cannot be sent the results
        yield request


X = np.ones(2, FLOAT32)
SUM = AllReduce((0, 1), X, "sum")


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ([SUM], [], r"(?s)Deadlock.*rank 0 waits in AllReduce.*rank 1 has finished"),
        ([SUM], [AllReduce((1, 0), X, "sum")], r"(?s)Deadlock.*rank 1 waits in AllReduce\(group=\(1, 0\)"),
        ([Receive(1, "t", 2, FLOAT32)], [SUM], r"(?s)Deadlock.*rank 0 waits in Receive\(peer=1, tag=t"),
        ([SUM], [AllGather((0, 1), X, (2, 2))], r"(?s)Mismatch.*rank 0 asks for AllReduce.*rank 1 asks for AllGather"),
        ([SUM], [AllReduce((0, 1), X, "max")], "Mismatch"),
        ([SUM], [AllReduce((0, 1), X[:1], "sum")], "Mismatch"),
        ([SUM], [AllReduce((0, 1), np.ones(2), "sum")], "Mismatch"),
        ([ReduceScatter((0, 1), X, (1, 1))], [ReduceScatter((0, 1), X, (2, 0))], "Mismatch"),
        ([AllToAll((0, 1), X, (1, 1), (1, 1))], [AllToAll((0, 1), X, (2, 0), (1, 0))], "Mismatch"),
        ([Broadcast((0, 1), X, 2, 0)], [Broadcast((0, 1), X, 2, 1)], "Mismatch"),
        ([Gather((0, 1), X, (2, 2), 2)], [], "root is not in the group"),
        ([Broadcast((0, 1), X, 2, 1)], [], "call for 0 elements"),
        ([AllReduce((0, 1), X, "mean")], [], "a reduction is"),
        ([Send(1, "t", X)], [Receive(0, "t", 3, FLOAT32)], "rank 0 sent 2 float32"),
        ([Send(1, "t", X)], [], "Rank 1 never received"),
        ([Send(2, "t", X)], [], "rank 2 is not running"),
        ([Send(1, "t", X[None])], [], "not flat"),
        ([AllReduce((1,), X, "sum")], [], "must hold the rank"),
        ([AllGather((0, 1), X, (2,))], [], "one count"),
        ([AllGather((0, 1), X, (3, 2))], [], "call for 3 elements"),
    ],
)
def test_requests_that_do_not_fit_name_their_ranks(first, second, message):
    with pytest.raises(TransportError, match=message):
        run_on_cpu(asking(*first), asking(*second))


def test_a_failure_names_its_rank_and_stops_the_others():
    def failing():
        yield SUM
        raise KeyError("weight")

    other = asking(SUM, SUM)
    with pytest.raises(KeyError, match="Raised on rank 1"):
        run_on_cpu(other, failing())
    assert other.gi_frame is None


def test_served_data_is_not_kept_alive():
    def work():
        held = [np.ones(2)]
        sent = weakref.ref(held[0])
        received = weakref.ref((yield AllReduce((0, 1), held.pop(), "sum")))
        yield SUM
        return sent() is None and received() is None

    assert run_on_cpu(work(), work()) == {0: True, 1: True}


def test_a_rank_cannot_reach_into_another_device():
    backends = dict(enumerate(emulated_backends(2)))
    shared = backends[0].from_host(X)

    def work(rank):
        yield AllReduce((0, 1), backends[rank].kernels["combine"](shared, how="sum"), "sum")

    with pytest.raises(DeviceFault, match="Device 1 touched memory of device 0"):
        LocalTransport(backends).run({0: work(0), 1: work(1)})
