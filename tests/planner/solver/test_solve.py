"""`solve` and `least_usage` against brute force, on graphs small enough to enumerate."""

from math import inf

import numpy as np
import pytest

from planner.solver import CostGraph, frontier, least_usage, narrow, solve
from support.cost_graphs import SHAPES, assert_sound, cases, enumerate_all, limits_to_try, random_graph


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_no_tolerance_gives_the_optimum_and_the_least_usage_among_ties(shape, ties):
    for seed in range(20):
        random = np.random.default_rng(seed)
        graph = random_graph(random, shape, ties=ties)
        costs, usages = enumerate_all(graph)
        assert least_usage(graph) == usages[costs < inf].min(initial=inf)
        for limit in limits_to_try(costs, usages, random):
            allowed = (costs < inf) & (usages <= (inf if limit is None else limit))
            solution = solve(graph, limit, tolerance=0)
            if not allowed.any():
                assert solution is None
                continue
            optimum = costs[allowed].min()
            assert graph.evaluate(solution.choices) == (solution.cost, solution.usage)
            assert solution.cost == pytest.approx(optimum, rel=1e-9)
            assert solution.lower_bound == pytest.approx(optimum, rel=1e-9)
            assert solution.usage == usages[allowed & (costs <= optimum * (1 + 1e-12))].min()


@pytest.mark.parametrize("tolerance", [0.01, 0.1])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_gap_is_within_the_tolerance(shape, tolerance):
    for graph, limit, optimum in cases(shape, 6):
        solution = solve(graph, limit, tolerance=tolerance)
        assert_sound(graph, limit, optimum, solution)
        assert solution is None or solution.cost <= solution.lower_bound * (1 + tolerance + 1e-9)


@pytest.mark.parametrize(("bins", "pairs_per_bin"), [(1, 512), (2, 512), (2, 4), (1, 1)])
def test_the_bound_holds_however_short_the_lists(monkeypatch, bins, pairs_per_bin):
    for name, value in {"FIRST_BINS": bins, "LAST_BINS": bins, "PAIRS_PER_BIN": pairs_per_bin}.items():
        monkeypatch.setattr(frontier, name, value)
    gaps = 0
    for shape in SHAPES:
        for graph, limit, optimum in cases(shape, 4):
            solution = solve(graph, limit, tolerance=0)
            assert_sound(graph, limit, optimum, solution)
            gaps += solution is not None and solution.lower_bound < solution.cost * 0.999
    assert gaps, "the lists were never short enough to lose anything"


@pytest.mark.parametrize("shape", SHAPES)
def test_branching_on_a_hub_gives_the_optimum(monkeypatch, shape):
    monkeypatch.setattr(narrow, "HUB_EDGES", 2)
    for graph, limit, optimum in cases(shape, 6):
        solution = solve(graph, limit, tolerance=0)
        assert_sound(graph, limit, optimum, solution)
        assert solution is None or (solution.cost, solution.lower_bound) == pytest.approx((optimum, optimum))


def test_no_time_still_gives_a_plan_that_fits():
    for graph, limit, optimum in cases("wheel", 6):
        assert_sound(graph, limit, optimum, solve(graph, limit, seconds=0))


@pytest.mark.parametrize("allowed", [0.02, 0.5, 1])
def test_large_tables_that_are_mostly_forbidden(allowed):
    for seed in range(4):
        random, graph = np.random.default_rng(seed), CostGraph()
        for node, size in enumerate((50, 60, 70)):
            graph.add_node(node, np.where(random.random(size) < allowed, 1, inf), random.integers(99, size=size))
        for u, v in ((0, 1), (2, 1), (0, 2)):
            graph.add_edge(u, v, random.random((50 + 10 * u, 50 + 10 * v)))
        costs, usages = enumerate_all(graph)
        optimum, solution = costs[usages <= 100].min(initial=inf), solve(graph, 100, tolerance=0)
        assert (solution.cost if solution else inf) == pytest.approx(optimum)


def test_usage_may_be_negative_or_fractional():
    graph = CostGraph()
    for node in range(10):
        graph.add_node(node, [0, 1 + node], [0.1, -0.3])
    assert solve(graph, least_usage(graph)).cost == 55
    assert solve(graph, -0.1).choices == {node: int(node < 3) for node in range(10)}


def test_free_choices_take_the_least_usage():
    graph = CostGraph()
    graph.add_node("a", [0, 0, 1e-15], [5, 3, 1])
    assert solve(graph).choices == {"a": 1}


def test_an_empty_graph_costs_nothing():
    assert solve(CostGraph(), 0).cost == least_usage(CostGraph()) == 0
