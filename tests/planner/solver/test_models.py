"""Graphs shaped like models: against HiGHS where it is quick, and against the solver's own bound where it is not."""

import numpy as np
import pytest

from benchmarks.solver_graphs import Transformer, binding_limit, unrolled
from benchmarks.solver_ilp import solve_ilp
from planner.solver import CostGraph, solve
from planner.solver.incumbent import Effort, Incumbent
from planner.solver.problem import Problem
from support.cost_graphs import SHAPES, random_graph


def assert_agrees_with_highs(graph, limit):
    ours, theirs = solve(graph, limit), solve_ilp(graph, limit, gap=1e-4)
    assert ours.usage <= limit
    assert theirs.lower_bound * (1 - 1e-6) <= ours.cost <= theirs.cost * 1.001
    assert ours.lower_bound <= theirs.cost * (1 + 1e-9)


@pytest.mark.parametrize("share", [0.02, 0.3])
@pytest.mark.parametrize(("layers", "tied"), [(2, False), (3, True)])
def test_a_transformer_agrees_with_highs(layers, tied, share):
    graph = Transformer(layers, (64,), tied).graph
    assert_agrees_with_highs(graph, binding_limit(graph, share))


def test_unrolled_steps_agree_with_highs():
    graph = unrolled(40, choices=4)
    assert_agrees_with_highs(graph, binding_limit(graph, 0.3))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_random_graph_agrees_with_highs(shape):
    graph = random_graph(np.random.default_rng(3), shape, forbidden=0.03)
    assert_agrees_with_highs(graph, binding_limit(graph, 0.5))


@pytest.mark.parametrize("share", [0.01, 0.03, 0.1, 0.5])
@pytest.mark.parametrize(
    "build", [lambda: Transformer(4).graph, lambda: Transformer(32, tied=True).graph, lambda: unrolled(100)]
)
def test_the_gap_closes_at_full_size(build, share):
    graph = build()
    solution = solve(graph, limit := binding_limit(graph, share))
    assert solution.usage <= limit
    assert solution.cost <= solution.lower_bound * (1.001 + 1e-9)


def test_equal_layers_need_not_choose_alike():
    graph, cost, usage, change = CostGraph(), np.array([1.0, 2.0]), np.array([3.0, 1.0]), 0.25 * (1 - np.eye(2))
    for layer in range(100):
        graph.add_node(layer, cost, usage)
        if layer:
            graph.add_edge(layer - 1, layer, change)
    solution = solve(graph, 227)
    assert (solution.cost, solution.usage) == (63 + 2 * 37 + 0.25, 226)


def test_repeated_layers_are_eliminated_once():
    def gates(layers):
        problem = Problem.from_listing(Transformer(layers, (8,)).graph.listing())
        return len(Incumbent.start(problem, 0, 0, Effort()).circuit.gates)

    assert gates(256) < gates(16) + 40
