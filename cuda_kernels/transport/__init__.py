"""How ranks exchange data. A rank's work is a generator: it yields requests and is sent the result of each.

Requests hold flat contiguous arrays. A `group` lists global ranks in the order of their pieces, a `root` is a global
rank, and counts are elements per member. Every result is fresh memory on the receiving rank's own device.

`LocalTransport` hosts all ranks. `mpi.MpiTransport` and `nccl.NcclTransport` host one in each process, and ask two more
things of the work, since NCCL has no tags and any of its calls may hold up the host until the peers have made theirs:

- A rank starts its receives from a peer in the order of that peer's sends. It may wait for them in any order.
- All ranks issue their requests in one common order, in which a send and the start of its receive are one event.
"""

from cuda_kernels.transport.local import LocalTransport
from cuda_kernels.transport.requests import (
    AllGather,
    AllReduce,
    AllToAll,
    Broadcast,
    Collective,
    Gather,
    RankWork,
    Receive,
    Reduce,
    ReduceScatter,
    Request,
    Scatter,
    Send,
    Start,
    Transport,
    TransportError,
    Wait,
)

__all__ = [
    "AllGather",
    "AllReduce",
    "AllToAll",
    "Broadcast",
    "Collective",
    "Gather",
    "LocalTransport",
    "RankWork",
    "Receive",
    "Reduce",
    "ReduceScatter",
    "Request",
    "Scatter",
    "Send",
    "Start",
    "Transport",
    "TransportError",
    "Wait",
]
