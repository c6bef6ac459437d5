"""The wires that a collective or a transfer crosses, and its share of them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mesh import GPU, Cluster, InputError, ProcessMesh

Numbers: TypeAlias = float | NDArray[Any]

_SWITCH_REDUCTION_GENERATIONS = ("hopper", "blackwell")
_SLOWEST_NVSWITCH = 300e9


class Link(NamedTuple):
    """How a group of ranks is connected. Each field is a number or an array; bandwidths are peak bytes per second.

    A device owns an equal share of its node's network. It cannot borrow its neighbours', which belong to other groups
    or other stages.
    """

    ranks: Numbers
    nodes: Numbers
    fewest_per_node: Numbers
    most_per_node: Numbers
    link_bandwidth: Numbers  # of one device, within its node
    device_network: Numbers  # one device's share of the network; infinite where no node boundary is crossed
    group_network: Numbers  # the shares of the group's devices in one node, together
    reduces_in_switch: Numbers  # 1 where the node's NVSwitch can add


def link_of(cluster: Cluster, mesh: ProcessMesh, axes: tuple[int, ...]) -> Link:
    """The worst connection among the groups that run a collective along `axes` at once."""
    return _worst_link(cluster, mesh.groups(axes))


def link_between(cluster: Cluster, ranks_a: Sequence[int], ranks_b: Sequence[int]) -> Link:
    """The worst connection when each of `ranks_a` sends to the rank in the same place of `ranks_b`.

    Lists of unequal length are matched in proportion, and senders that share a receiver share its bandwidth.
    """
    senders, receivers = np.asarray(ranks_a, dtype=np.int64), np.asarray(ranks_b, dtype=np.int64)
    if not senders.size or not receivers.size:
        raise InputError("A transfer needs at least one rank on each side.")
    count = max(senders.size, receivers.size)
    pairs = np.stack([side[np.arange(count) * side.size // count] for side in (senders, receivers)], axis=1)
    moving = pairs[pairs[:, 0] != pairs[:, 1]]
    link = _worst_link(cluster, moving if moving.size else pairs[:, :1])
    fan_in = count / receivers.size
    return link._replace(
        link_bandwidth=link.link_bandwidth / fan_in,
        device_network=link.device_network / fan_in,
        group_network=link.group_network / fan_in,
    )


def stack_links(links: Iterable[Link]) -> Link:
    """One Link whose fields are arrays, with an element for each of `links`."""
    return Link(*np.array(list(links), dtype=np.float64).reshape(-1, len(Link._fields)).T)


def _worst_link(cluster: Cluster, groups: NDArray[np.int64]) -> Link:
    """Each field at its worst over `groups`, which has the ranks of one group in each row."""
    if not groups.size or not 0 <= groups.min() <= groups.max() < cluster.device_count:
        raise InputError(f"The cluster {cluster} has ranks 0 to {cluster.device_count - 1}. Use one or more of those.")
    size = groups.shape[1]
    # In order of rank, the members of a group that share a node stand together, as one run.
    ranks = np.sort(groups, axis=1).ravel()
    nodes = cluster.node_ids[ranks]
    opens_run = np.ones(ranks.size + 1, dtype=bool)
    opens_run[1:-1] = nodes[1:] != nodes[:-1]
    opens_run[::size] = True
    starts = np.flatnonzero(opens_run)
    lengths = starts[1:] - starts[:-1]
    kinds = cluster.group_ids[ranks[starts[:-1]]]
    gpus = [cluster.groups[kind].gpu for kind in np.flatnonzero(np.bincount(kinds))]

    shares = np.array([group.internode_bandwidth / group.devices_per_node for group in cluster.groups])
    networks = np.where(lengths < size, shares[kinds], np.inf)
    return Link(
        ranks=size,
        nodes=int(opens_run[:-1].reshape(-1, size).sum(axis=1).max()),
        fewest_per_node=int(lengths.min()),
        most_per_node=int(lengths.max()),
        link_bandwidth=min(gpu.link_bandwidth for gpu in gpus),
        device_network=float(networks.min()),
        group_network=float((networks * lengths).min()),
        reduces_in_switch=int(all(_reduces_in_switch(gpu) for gpu in gpus)),
    )


def _reduces_in_switch(gpu: GPU) -> bool:
    return gpu.generation in _SWITCH_REDUCTION_GENERATIONS and gpu.link_bandwidth >= _SLOWEST_NVSWITCH
