import math
from collections import Counter

import numpy as np
import pytest

from mesh import Cluster, InputError, ProcessMesh
from planner.cost.links import Link, link_between, link_of, stack_links

ADAPTER = 50e9  # an H100's share of its node's network


def grid(*shape):
    return ProcessMesh(shape, range(math.prod(shape)))


def test_each_axis_crosses_its_own_links():
    cluster, mesh = Cluster("4x8xh100"), grid(4, 8)
    assert link_of(cluster, mesh, (1,)) == Link(8, 1, 8, 8, 450e9, math.inf, math.inf, 1)
    assert link_of(cluster, mesh, (0,)) == Link(4, 4, 1, 1, 450e9, ADAPTER, ADAPTER, 1)
    assert link_of(cluster, mesh, (1, 0)) == Link(32, 4, 8, 8, 450e9, ADAPTER, 8 * ADAPTER, 1)
    assert link_of(cluster, mesh, ()).ranks == 1


def test_groups_in_one_node_divide_its_network():
    link = link_of(Cluster.parse("2x8xh100", internode_gbps=800), grid(8, 2), (0,))
    assert (link.device_network, link.group_network) == (12.5e9, 50e9)


def test_one_group_that_straddles_nodes_sets_the_price():
    cluster = Cluster("3x6xh100")
    assert link_of(cluster, grid(6, 3), (1,)).nodes == 1
    straddling = link_of(cluster, grid(4, 4), (1,))
    assert (straddling.nodes, straddling.group_network) == (2, 2 * ADAPTER)


def test_only_the_kinds_of_node_in_use_count():
    cluster = Cluster("8xh100+8xa100-80gb")
    assert link_of(cluster, grid(8), (0,)).link_bandwidth == 450e9
    assert link_of(cluster, grid(16), (0,)) == Link(16, 2, 8, 8, 300e9, 25e9, 200e9, 0)


def test_random_placements_agree_with_counting():
    random = np.random.default_rng(0)
    cluster = Cluster("3x6xh100+2x4xl40s+1xa100-40gb")
    shares = [ADAPTER] * 3 + [25e9 / 8] * 2 + [25e9]
    for _ in range(100):
        shape = random.integers(1, 4, size=3)
        mesh = ProcessMesh(shape, random.permutation(27)[: shape.prod()])
        axes = tuple(random.permutation(3)[: random.integers(4)].tolist())
        spreads = [Counter(cluster.node_ids[list(mesh.group(rank, axes))]) for rank in mesh.process_ids]
        networks = [shares[node] * count for spread in spreads if len(spread) > 1 for node, count in spread.items()]
        link = link_of(cluster, mesh, axes)
        assert link.nodes == max(map(len, spreads))
        assert link.most_per_node == max(max(spread.values()) for spread in spreads)
        assert link.group_network == min(networks, default=math.inf)
        assert link.link_bandwidth == min(cluster.gpu_of(rank).link_bandwidth for rank in mesh.process_ids)


def test_32_stages_on_4_nodes_cross_3_boundaries():
    cluster = Cluster("4x8xh100")
    assert [rank for rank in range(31) if link_between(cluster, [rank], [rank + 1]).nodes > 1] == [7, 15, 23]


def test_senders_share_a_receiver():
    cluster = Cluster("2x8xh100")
    assert link_between(cluster, range(8), range(8, 16)).device_network == ADAPTER
    assert link_between(cluster, range(8), range(8, 10)).device_network == ADAPTER / 4
    assert link_between(cluster, range(2), range(8, 16)).device_network == ADAPTER


def test_a_stage_sends_nothing_to_itself():
    assert link_between(Cluster("8xh100"), [0, 1], [0, 1]).ranks == 1


@pytest.mark.parametrize("ranks", [[], [8], [-1]])
def test_ranks_outside_the_cluster_are_refused(ranks):
    with pytest.raises(InputError, match="rank"):
        link_between(Cluster("8xh100"), [0], ranks)


def test_stacking_makes_an_array_of_each_field():
    links = [link_of(Cluster("4x8xh100"), grid(4, 8), axes) for axes in ((0,), (1,), ())]
    assert list(zip(*stack_links(links), strict=True)) == links
    assert stack_links([]).ranks.shape == (0,)
