"""`solve` and `least_usage` against brute force, on graphs small enough to enumerate."""

from math import inf

import numpy as np
import pytest

from planner.solver import least_usage, solve
from support.cost_graphs import SHAPES, enumerate_all, random_graph


def limits_to_try(costs, usages, random):
    """No limit, one just too small, the tightest, and some at and between the usages that occur."""
    possible = usages[costs < inf]
    if not possible.size:
        return [None, usages.max()]
    loosest = possible[costs[costs < inf].argmin()]
    return [
        None,
        possible.min() - 1,
        possible.min(),
        random.choice(possible),
        *random.uniform(possible.min(), loosest, 3),
    ]


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_no_tolerance_gives_the_optimum_and_the_least_usage_among_ties(shape, ties):
    for seed in range(25):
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
