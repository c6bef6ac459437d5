"""How much of its data sheet the hardware delivers. `fit_prices.py` and `fit_runs.py` in benchmarks/ print these."""

from typing import NamedTuple

from mesh import GPU
from mesh.efficiency import KernelEfficiency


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
    congestion: float  # how much longer a collective's bytes take with each doubling of its nodes beyond two


# From timings of single kernels. The constants from `sustained` on come from whole training runs.
AMPERE = KernelEfficiency(
    launch_seconds=4.94e-06,
    host_seconds=2e-05,  # assumed, like the backward pass's work; `calibrate` measures both
    matmul=0.813,
    matmul_memory=0.693,
    tile_overhead=161.0,
    idle_outputs=2310.0,
    attention=0.664,
    attention_backward=2.5,
    score_overhead=67.5,
    row_overhead=126000.0,
    idle_rows=117.0,
    streaming=0.759,
    sustained=1.0,  # its upper limit, which a free fit passes by 2%
    overlap_slowdown=0.45,
    flash_1=0.558,
    flash_2=1.0,
    unfused_passes=4.06,
)
HOPPER = AMPERE._replace(
    launch_seconds=2.9e-06,
    matmul=0.848,
    matmul_memory=0.829,
    tile_overhead=165.0,
    idle_outputs=1480.0,
    attention=0.881,
    score_overhead=135.0,
    row_overhead=285000.0,
    idle_rows=185.0,
    streaming=0.941,
    sustained=0.763,
    flash_1=0.355,
    flash_2=0.518,
)
BLACKWELL = HOPPER._replace(sustained=0.561)
CPU = AMPERE._replace(host_seconds=0.0)  # NumPy computes as it is called, so its launch includes the host's time
NCCL = NetworkEfficiency(
    launch_seconds=7.56e-06,
    link_hop_seconds=8.65e-07,
    network_hop_seconds=7.8e-05,
    link=0.832,
    network=0.924,
    own_piece=0.355,
    pipeline_fill=1.25,
    switch_speedup=1.28,
    congestion=0.175,
)

# A generation without measurements borrows from its nearest relative.
KERNELS = {"cpu": CPU, "volta": AMPERE, "ampere": AMPERE, "ada": AMPERE, "hopper": HOPPER, "blackwell": BLACKWELL}


def efficiency_of(gpu: GPU) -> KernelEfficiency:
    usual = KERNELS[gpu.generation]
    return usual._replace(**gpu.calibration) if gpu.calibration else usual
