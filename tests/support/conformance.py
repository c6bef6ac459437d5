"""The suite that every transport passes. A case is the work of one of four ranks, and checks its own results."""

from functools import partial

import numpy as np
from ml_dtypes import bfloat16

from cuda_kernels.transport import (
    AllGather,
    AllReduce,
    AllToAll,
    Broadcast,
    Gather,
    Receive,
    Reduce,
    ReduceScatter,
    Scatter,
    Send,
    Start,
    Wait,
)
from cuda_kernels.transport.requests import describe

RANKS = 4
DTYPES = [np.dtype(one) for one in (np.float32, bfloat16, np.float16, np.int64, np.int8)]
# Groups out of rank order, two that work at once, and some of one rank; with even, uneven and empty pieces.
GROUPINGS = [
    {(2, 0, 3, 1): (3, 0, 5, 1)},
    {(2, 0, 3, 1): (2, 2, 2, 2)},
    {(2, 0, 3, 1): (0, 0, 0, 0)},
    {(3, 0): (4, 1), (1, 2): (0, 2)},
    {(0,): (3,), (1, 3, 2): (40_000, 30_001, 7)},
]


def values(rank, count, salt=0):
    """Whole numbers so small that their sums are exact in every dtype."""
    return np.random.default_rng([rank, count, salt]).integers(-15, 16, count)


def piece(array, counts, position):
    return np.split(array, np.cumsum(counts)[:-1])[position]


# Each gives a rank's data, a function that makes its request from that, and the result that it must get.
def all_reduce(how, group, counts, rank):
    expected = getattr(np, how)([values(member, sum(counts)) for member in group], axis=0)
    return values(rank, sum(counts)), lambda data: AllReduce(group, data, how), expected


def reduce(how, group, counts, rank):
    own, _, total = all_reduce(how, group, counts, rank)
    return own, lambda data: Reduce(group, data, how, group[-1]), total if rank == group[-1] else []


def broadcast(group, counts, rank):
    sent = values(group[-1], sum(counts))
    return sent if rank == group[-1] else [], lambda data: Broadcast(group, data, sent.size, group[-1]), sent


def all_gather(group, counts, rank):
    parts = list(map(values, group, counts))
    return parts[group.index(rank)], lambda data: AllGather(group, data, counts), np.concatenate(parts)


def gather(group, counts, rank):
    own, _, joined = all_gather(group, counts, rank)
    return own, lambda data: Gather(group, data, counts, group[-1]), joined if rank == group[-1] else []


def reduce_scatter(group, counts, rank):
    own, _, total = all_reduce("sum", group, counts, rank)
    return own, lambda data: ReduceScatter(group, data, counts), piece(total, counts, group.index(rank))


def scatter(group, counts, rank):
    own, _, sent = broadcast(group, counts, rank)
    return own, lambda data: Scatter(group, data, counts, group[-1]), piece(sent, counts, group.index(rank))


def all_to_all(group, counts, rank):
    def message(source, target):
        return values(source, counts[(group.index(source) + 2 * group.index(target)) % len(group)], target)

    sent, received = [message(rank, other) for other in group], [message(other, rank) for other in group]
    sizes = [tuple(map(len, parts)) for parts in (sent, received)]
    return np.concatenate(sent), lambda data: AllToAll(group, data, *sizes), np.concatenate(received)


COLLECTIVES = {
    f"{kind.__name__}_{how}": partial(kind, how) for kind in (all_reduce, reduce) for how in ("sum", "max", "min")
} | {kind.__name__: kind for kind in (broadcast, all_gather, gather, reduce_scatter, scatter, all_to_all)}


def trials(collectives, rank, backend):
    """Requests in every grouping and dtype, each with its expected result."""
    for grouping in GROUPINGS:
        group = next(group for group in grouping if rank in group)
        for dtype in DTYPES:
            for collective in collectives:
                own, request, expected = collective(group, grouping[group], rank)
                yield request(backend.from_host(np.asarray(own).astype(dtype))), expected


def overwrite(array):
    if array.size:
        array.view(np.uint8).fill(99)


def assert_result(backend, request, result, expected):
    """The result is right, and shares no memory with the request's data."""
    overwrite(request.data)
    assert (result.dtype, result.shape) == (request.data.dtype, (len(expected),))
    np.testing.assert_array_equal(backend.to_host(result).astype(float), expected, err_msg=describe(request))


def one_by_one(collective, rank, backend):
    for request, expected in trials([collective], rank, backend):
        assert_result(backend, request, (yield request), expected)


def started_in_buckets(rank, backend):
    """Two tickets are open while another collective runs, and the later one is waited for first."""
    made = [list(trials(COLLECTIVES.values(), rank, backend)) for _ in range(2)]
    tickets = []
    for listed in made:
        tickets.append((yield Start(tuple(request for request, _ in listed))))
    yield from one_by_one(all_gather, rank, backend)
    for ticket, listed in zip(tickets[::-1], made[::-1], strict=True):
        for (request, expected), result in zip(listed, (yield Wait(ticket)), strict=True):
            assert_result(backend, request, result, expected)


def messages(rank, backend):
    """All send to all, themselves too. Senders reuse their data at once, and receivers read in reverse."""
    pending = []
    for sender, receiver in np.ndindex(RANKS, RANKS):
        for count, dtype in zip((3, 100_000, 0, 3, 5), DTYPES, strict=True):
            sent, tag = values(sender, count, receiver), ("tag", dtype.name)
            if rank == sender:
                data = backend.from_host(sent.astype(dtype))
                yield Send(receiver, tag, data)
                overwrite(data)
            if rank == receiver:
                pending.append(((yield Start((Receive(sender, tag, count, dtype),))), sent))
    for ticket, sent in reversed(pending):
        (result,) = yield Wait(ticket)
        np.testing.assert_array_equal(backend.to_host(result).astype(float), sent)


def passed_round_a_ring(rank, backend):
    token = backend.from_host(np.ones(2, np.float32))
    if rank:
        token = yield Receive(rank - 1, "ring", 2, token.dtype)
    yield Send((rank + 1) % RANKS, "ring", token + token)
    if not rank:
        assert backend.to_host((yield Receive(RANKS - 1, "ring", 2, token.dtype))).tolist() == [2**RANKS] * 2


def the_same_bits_everywhere(rank, backend):
    """Or replicas of a weight would drift apart."""
    everyone = tuple(range(RANKS))
    for dtype in DTYPES[:2]:
        own = np.random.default_rng(rank).standard_normal(1001).astype(dtype)
        total = yield AllReduce(everyone, backend.from_host(own), "sum")
        copies = backend.to_host((yield AllGather(everyone, total, (own.size,) * RANKS))).reshape(RANKS, -1)
        assert len({copy.tobytes() for copy in copies}) == 1


CASES = {name: partial(one_by_one, collective) for name, collective in COLLECTIVES.items()}
CASES |= {case.__name__: case for case in (started_in_buckets, messages, passed_round_a_ring, the_same_bits_everywhere)}


def run_case(name, transport):
    transport.run({rank: CASES[name](rank, backend) for rank, backend in transport.backends.items()})
