"""The search for wide graphs: against brute force, with and without its parts, and on graphs with a planted answer."""

import subprocess
import sys
from math import inf
from threading import Event
from unittest import mock

import networkx as nx
import numpy as np
import pytest

import planner
from benchmarks.solver_models import dense_net
from mesh import InputError, ProcessMesh
from planner.search import stages
from planner.solver import CostGraph, UndecidedError, incumbent, least_usage, search, solve
from planner.solver.problem import Problem
from planner.solver.wide import driver, enumeration
from planner.solver.wide.model import Model
from planner.solver.wide.reduction import reduce
from support.cost_graphs import SHAPES, assert_sound, cases, enumerate_all

MARK = 10**18


@pytest.fixture
def little_effort(monkeypatch):
    monkeypatch.setattr(search, "Effort", lambda *given: incumbent.Effort(*given, left=0))
    monkeypatch.setattr(driver, "PASSES_OF_EFFORT", 400)


@pytest.fixture
def always_explored(monkeypatch):
    monkeypatch.setattr(incumbent, "exact_circuit", lambda *_: None)
    monkeypatch.setattr(enumeration, "MAX_LOG_WORK", -1)
    monkeypatch.setattr(search, "Effort", lambda *given: incumbent.Effort(*given, left=1 << 24))


def model_of(graph, limit):
    problem = Problem.from_listing(graph.listing())
    return Model.of(problem, problem.cost, inf if limit is None else limit)


@pytest.mark.parametrize("shape", SHAPES)
def test_small_graphs_with_intervals_are_solved_exactly(shape):
    for graph, limit, optimum in cases(shape, 4, timed=True):
        solution = solve(graph, limit, tolerance=0)
        assert_sound(graph, limit, optimum, solution)
        assert solution is None or (solution.cost, solution.lower_bound) == pytest.approx((optimum, optimum))


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_reductions_keep_the_optimum(shape, timed):
    before = after = 0
    for graph, limit, optimum in cases(shape, 8, timed=timed, forcing=0.25, forbidden=0.02):
        if (reduced := reduce(model := model_of(graph, limit), lambda: False)) is None:
            assert optimum == inf
            continue
        choices, cost = enumeration.optimum(reduced[0])
        assert cost == pytest.approx(optimum)
        before, after = before + len(model.unary), after + len(reduced[0].unary)
        if cost < inf:
            for step in reversed(reduced[1]):
                choices = step.restore(choices)
            true_cost, usage = graph.evaluate(dict(zip(graph.graph, choices, strict=True)))
            assert true_cost == pytest.approx(optimum)
            assert limit is None or usage <= limit
    assert after < 0.8 * before


def test_a_chain_of_forced_choices_becomes_one_node():
    graph, shift = CostGraph(), np.where(np.roll(np.eye(3), 1, 0), 0, inf)
    for node in range(500):
        graph.add_node(node, [0, 1, 3], [3, 1, 0], (node, node + 2))
        if node:
            graph.add_edge(node - 1, node, shift)
    model, _ = reduce(model_of(graph, 4), lambda: False)
    assert (len(model.sizes), len(model.ends)) == (1, 0)


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("shape", ["clique", "wheel", "parts"])
def test_exploring_gives_a_true_bound_and_nearly_always_the_optimum(always_explored, shape, timed):
    misses = []
    for graph, limit, optimum in cases(shape, 5, timed=timed, forbidden=0.05):
        try:
            solution = solve(graph, limit)
        except UndecidedError:
            costs, usages = enumerate_all(graph)
            assert limit <= usages[costs < inf].min(), "only the tightest limit may defeat the search"
            continue
        assert_sound(graph, limit, optimum, solution)
        if solution:
            misses.append(solution.cost > optimum * 1.001)
    assert np.mean(misses) <= 0.1


def test_a_large_clique_is_answered_and_the_answer_repeats(little_effort):
    random = np.random.default_rng(0)
    graph, planted = CostGraph(), random.integers(10, size=40)
    for node in range(40):
        graph.add_node(node, np.ones(10), np.arange(10))
    for u, v in nx.complete_graph(40).edges:
        cost = 1 + random.random((10, 10))
        cost[planted[u], planted[v]] = 0
        graph.add_edge(u, v, cost)
    assert solve(graph).choices == dict(enumerate(planted))
    assert least_usage(graph) == 0
    limit = planted.sum() - 5
    solution = solve(graph, limit)
    assert solution.usage <= limit
    assert 40 <= solution.lower_bound <= solution.cost < 40 + 3 * 2 * 39  # at most three nodes leave the planted plan
    assert solve(graph, limit) == solution


def layers(count=30, side=4):
    """Grids of nodes that would rather agree, tied layer to layer. The cheaper a choice, the more it uses."""
    random, graph, differ = np.random.default_rng(0), CostGraph(), 40 * (1 - np.eye(4, dtype=int))
    structure = nx.grid_graph((count, side, side))
    for node in structure:
        cost, usage = np.sort(random.integers(200, size=4)), np.sort(random.integers(100, size=4))[::-1]
        graph.add_node(node, cost, usage, (node[2], node[2] + 1 + 9 * (node[0] == 0)))
    for u, v in structure.edges:
        graph.add_edge(u, v, differ)
    return graph


def test_a_limit_that_binds_at_many_times_leaves_a_small_gap(little_effort):
    solution = solve(graph := layers(), 2400)
    assert graph.evaluate(solution.choices) == (solution.cost, solution.usage)
    assert solution.usage <= 2400
    assert 1.1 * solve(graph).cost < solution.lower_bound <= solution.cost < 1.03 * solution.lower_bound
    assert type(solution.cost) is type(solution.lower_bound) is int


def test_stopping_returns_the_plan_that_progress_reported():
    stop, reports = Event(), []

    def progress(cost, bound):
        reports.append((cost, bound))
        stop.set()

    solution = solve(layers(), 2400, tolerance=0, seconds=600, stop=stop, progress=progress)
    assert reports[0][1] <= solution.lower_bound <= solution.cost <= reports[0][0]


def test_no_time_still_gives_a_plan_that_fits():
    assert solve(layers(), 2400, seconds=0).usage <= 2400


def test_no_time_gives_the_smallest_choices_even_if_they_need_a_marked_pair():
    graph = CostGraph()
    for pair in range(30):
        for side in range(2):
            graph.add_node((pair, side), [1, 1], [0, 1], (side, side + 1))
        graph.add_edge((pair, 0), (pair, 1), [[MARK, 0], [0, MARK]])
    assert solve(graph, 15, seconds=0).usage <= 15
    assert solve(graph, 15).cost == 60


def test_a_failure_in_the_caller_ends_every_thread():
    def progress(cost, bound):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        solve(layers(), 2400, tolerance=0, seconds=600, progress=progress)


def test_prices_prove_that_nothing_fits():
    """Each node alone can be small, but of two neighbours one must be large."""
    graph = CostGraph()
    for node in range(60):
        graph.add_node(node, [1.0, 2.0, 3.0], [5, 4, 0], (0, 1))
        graph.add_edge(node, (node + 1) % 60, [[0, 0, 0], [0, 0, 0], [0, 0, inf]])
    assert solve(graph, 115) is None
    assert solve(graph, 120).cost == 150


@pytest.mark.parametrize("nodes", [12, 60])
def test_marked_pairs_that_cannot_be_avoided_are_fewest_and_summed_exactly(nodes):
    graph = CostGraph()
    for node in range(nodes):
        graph.add_node(node, [3, 1], [1, 2], (0, 1))
        graph.add_edge(node, (node + 1) % nodes, np.full((2, 2), MARK))
        graph.add_edge(node, (node + 2) % nodes, np.array([[0, 0], [0, MARK if node == 0 else 0]]))
    solution = solve(graph, 2 * nodes)
    assert solution.cost == nodes * MARK + nodes + 2
    assert 0.9 * nodes * MARK < solution.lower_bound <= solution.cost


def test_a_densely_connected_model_is_planned_even_if_the_solver_cannot_decide(monkeypatch):
    def undecided_at_first(graph, limit):
        limits.append(limit)
        if limit is not None and not any(limits[:-1]):
            raise UndecidedError
        return solve(graph, limit)

    graph, limits, options = dense_net(12), [], {"mesh": ProcessMesh([4], range(4)), "micro_batch": 4096}
    with mock.patch.object(driver, "solve_wide", wraps=driver.solve_wide) as wide:
        found = planner.plan(graph, "4xh100", **options).to_dict()
    assert wide.called
    assert found["fits"] and found["gap"] < 0.01
    monkeypatch.setattr(stages, "solve", undecided_at_first)
    assert planner.plan(graph, "4xh100", **options).to_dict()["fits"]
    assert any(limits)


def test_least_usage_refuses_intervals():
    with pytest.raises(InputError, match="intervals"):
        least_usage(layers(2, 1))


def test_a_narrow_graph_does_not_import_numba():
    code = (
        "from planner.solver import *; g = CostGraph(); g.add_node(0, [1.0]); solve(g); import sys; print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "planner.solver.narrow" in modules
    assert "numba" not in modules
