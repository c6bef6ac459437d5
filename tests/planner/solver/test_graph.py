"""How tables add up in a `CostGraph`, and what it refuses."""

import numpy as np
import pytest

from mesh.errors import InputError
from planner.solver import CostGraph, solve


@pytest.fixture
def graph():
    graph = CostGraph()
    graph.add_node("a", [1, 2], [10, 20])
    graph.add_node(("b", 0), [3, 4, 5])
    return graph


def test_repeated_nodes_and_edges_add_up_in_either_orientation(graph):
    table = np.arange(6.0).reshape(2, 3)
    graph.add_node("a", [100, 200], [1, 2])
    graph.add_edge("a", ("b", 0), table)
    graph.add_edge(("b", 0), "a", 10 * table.T, 1000 * table.T)
    graph.add_edge("a", "a", [[0, 9], [9, 0.5]], [[0, 9], [9, 0.25]])
    assert graph.evaluate({"a": 1, ("b", 0): 0}) == (2 + 3 + 200 + 3 + 30 + 0.5, 20 + 2 + 3000 + 0.25)
    assert table.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_integers_add_up_exactly_past_64_bits(graph):
    for _ in range(11):
        graph.add_edge("a", ("b", 0), np.full((2, 3), 10**18 + 1))
        graph.add_node("c", np.array([100], np.int8))
    assert graph.evaluate({"a": 0, ("b", 0): 0, "c": 0})[0] == solve(graph).cost == 11 * 10**18 + 11 + 4 + 1100


def test_usage_counts_from_the_start_of_an_interval_to_just_before_its_end(graph):
    for key, usage, interval in [("c", 1, (0, 5)), ("d", 2, (5, 9)), ("e", 4, (8, 20)), ("f", 99, (8, 8))]:
        graph.add_node(key, [0], [usage], interval)
    assert graph.evaluate(dict.fromkeys(graph.graph, 0))[1] == solve(graph, 16).usage == 10 + 2 + 4
    assert solve(graph, 15) is None


def test_sums_of_shared_tables_stay_shared():
    graph, node, edge = CostGraph(), np.ones(2), np.eye(2)
    for index in range(10):
        graph.add_node(index, node)
        graph.add_edge(index, index, edge)
        graph.add_edge(index, (index + 1) % 10, edge)
        graph.add_edge((index + 1) % 10, index, edge)
    assert len(graph.listing().tables) == 2


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda g: g.add_node("a", [1, 2, 3]), r"node 'a' has shape \(2,\)"),
        (lambda g: [g.add_node("a", [0, 0], None, (0, end)) for end in (1, 2)], r"has the interval \(0, 1\)"),
        (lambda g: g.add_node("c", []), "'c' has no choices"),
        (lambda g: g.add_node("c", [1], [1, 2]), "usage of node 'c'"),
        (lambda g: g.add_node("c", [-1]), "'c' has a bad entry. Costs must"),
        (lambda g: g.add_node("c", [np.nan]), "'c' has a bad entry. Costs must"),
        (lambda g: g.add_node("c", [1], [np.inf]), "Usage must be finite"),
        (lambda g: g.add_edge("a", "c", np.ones((2, 2))), "'c' has no choices"),
        (lambda g: g.add_edge("a", ("b", 0), np.ones((3, 2))), r"needs the shape \(2, 3\)"),
        (lambda g: g.add_edge("a", "a", np.ones(2)), "one entry per pair"),
        (lambda g: g.evaluate({"a": 2, ("b", 0): 0}), "'a' a choice from 0 to 1"),
        (lambda g: solve(g, float("nan")), "limit=nan"),
        (lambda g: solve(g, tolerance=-1), "tolerance=-1"),
    ],
)
def test_mistakes_are_named(graph, mistake, message):
    with pytest.raises(InputError, match=message):
        mistake(graph)
        solve(graph)
