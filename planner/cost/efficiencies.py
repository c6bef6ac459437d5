"""How much of its data sheet the hardware delivers. `benchmarks/fit_prices.py` prints these values."""

from typing import NamedTuple


class KernelEfficiency(NamedTuple):
    """What the kernels of one generation of GPU achieve."""

    launch_seconds: float  # the shortest kernel, when the host keeps the queue full
    matmul: float  # fraction of peak FLOP/s in the main loop of a product
    matmul_memory: float  # fraction of memory bandwidth in a memory-bound product
    tile_overhead: float  # starting and storing a tile costs as much as this many more steps of k
    idle_outputs: float  # outputs per multiprocessor that the last, partly filled wave could have made
    attention: float  # fraction of peak FLOP/s in the main loop of fused attention
    row_overhead: float  # FLOPs' worth of set-up, masked diagonal and rescaling for each query row
    idle_rows: float  # query rows per multiprocessor that the last wave could have handled
    streaming: float  # fraction of memory bandwidth in an elementwise kernel
    sustained: float  # arithmetic rate of a long training run over that of a short benchmark


class NetworkEfficiency(NamedTuple):
    """What NCCL achieves."""

    launch_seconds: float
    link_hop_seconds: float  # one step of a ring within a node
    network_hop_seconds: float  # one level of a tree across nodes
    link: float  # fraction of the link's bandwidth
    network: float  # fraction of the network's bandwidth
    own_piece: float  # copying a rank's own piece, relative to sending it
    pipeline_fill: float  # filling the pipeline of chunks takes this × sqrt(latency × transfer time)
    switch_speedup: float  # of an all-reduce that adds in the NVSwitch


AMPERE = KernelEfficiency(
    launch_seconds=4.93e-06,
    matmul=0.813,
    matmul_memory=0.692,
    tile_overhead=161.0,
    idle_outputs=2310.0,
    attention=0.587,
    row_overhead=112000.0,
    idle_rows=117.0,
    streaming=0.759,
    sustained=1.0,
)
HOPPER = KernelEfficiency(
    launch_seconds=2.9e-06,
    matmul=0.847,
    matmul_memory=0.828,
    tile_overhead=164.0,
    idle_outputs=1440.0,
    attention=0.657,
    row_overhead=231000.0,
    idle_rows=174.0,
    streaming=0.941,
    sustained=0.695,
)
NCCL = NetworkEfficiency(
    launch_seconds=7.56e-06,
    link_hop_seconds=8.65e-07,
    network_hop_seconds=7.79e-05,
    link=0.832,
    network=0.924,
    own_piece=0.355,
    pipeline_fill=1.25,
    switch_speedup=1.28,
)

# A generation without measurements borrows from its nearest relative.
KERNELS = {"cpu": AMPERE, "volta": AMPERE, "ampere": AMPERE, "ada": AMPERE, "hopper": HOPPER, "blackwell": HOPPER}
