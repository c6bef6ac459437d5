"""`minimum_cost` against brute force on each entry of the batch."""

import networkx as nx
import numpy as np
import pytest

from mesh.errors import InputError
from planner.solver import CostGraph, circuit, minimum_cost, screening
from support.cost_graphs import SHAPES, enumerate_all


def batched_graph(random, structure, batch, choices=(1, 2, 3, 4)):
    """The batched graph, some of whose tables broadcast, and the plain graph of each entry."""
    sizes = {node: random.choice(choices) for node in structure}
    batched, plain = CostGraph(), [CostGraph() for _ in range(batch)]
    edges = list(structure.edges)
    repeated = [(v, u) for u, v in edges[:2]]
    for index, ends in enumerate([*((node,) for node in structure), *edges, *repeated, (0, 0)]):
        cost = random.random([*map(sizes.get, ends), random.choice([1, batch]) if index else batch], np.float32)
        cost[random.random(cost.shape) < 0.05] = np.inf
        cost.flags.writeable = False
        entries = [cost[..., entry % cost.shape[-1]] for entry in range(batch)]
        for graph, table in zip([batched, *plain], [cost, *entries], strict=True):
            (graph.add_node if len(ends) == 1 else graph.add_edge)(*ends, table)
    return batched, plain


@pytest.mark.parametrize("batch", [1, 7])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_entry_is_the_optimum_of_its_graph(shape, batch):
    for seed in range(8):
        batched, plain = batched_graph(np.random.default_rng(seed), SHAPES[shape](seed), batch)
        found = minimum_cost(batched)
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, [enumerate_all(graph)[0].min() for graph in plain], rtol=1e-5)


def test_a_wide_graph_gets_a_lower_bound(monkeypatch):
    batched, plain = batched_graph(np.random.default_rng(0), nx.complete_graph(7), 5, choices=[5])
    monkeypatch.setattr(circuit, "MAX_JOIN_ENTRIES", 1000)
    optima = np.array([enumerate_all(graph)[0].min() for graph in plain])
    ratios = minimum_cost(batched) / optima
    assert ratios.max() <= 1 + 1e-5
    assert 0.5 < ratios.min() < 0.999


def test_a_batch_taken_in_parts_gives_the_same(monkeypatch):
    batched, _ = batched_graph(np.random.default_rng(0), nx.wheel_graph(6), 23, choices=[3])
    whole = minimum_cost(batched)
    monkeypatch.setattr(screening, "MAX_ENTRIES", 300)
    np.testing.assert_array_equal(minimum_cost(batched), whole)


def test_products_go_through_the_given_kernel():
    batched, _ = batched_graph(np.random.default_rng(0), nx.cycle_graph(6), 5, choices=[3])
    calls = []

    def min_plus(a, b):
        calls.append(a.flags.c_contiguous and b.flags.c_contiguous and a.shape[2] == b.shape[2])
        return (a[:, :, None] + b).min(1)

    np.testing.assert_array_equal(minimum_cost(batched, min_plus), minimum_cost(batched))
    assert calls == [True] * 4


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ([np.ones((2, 3)), np.ones((2, 4))], r"batches of \[3, 4\]"),
        ([np.ones(2)], "and then a batch axis"),
        ([np.full((2, 1), np.nan)], "negative or NaN"),
    ],
)
def test_bad_batches_are_refused(tables, message):
    graph = CostGraph()
    for node, table in enumerate(tables):
        graph.add_node(node, table)
    with pytest.raises(InputError, match=message):
        minimum_cost(graph)
