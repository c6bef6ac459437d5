"""Improve a plan on a graph too wide to eliminate: hold some nodes still, and solve the narrow rest exactly."""

from collections.abc import Callable
from math import inf

import numpy as np

from planner.solver.graph import Array
from planner.solver.incumbent import Incumbent
from planner.solver.problem import Assignment

PATIENCE = 24  # re-solves in a row that may fail to improve the plan
MAX_TERMS = 1 << 16  # terms visited over all re-solves; a search with a deadline goes on until then
RESTARTS = 4


def improve(state: Incumbent, start: Array, solve_narrow: Callable[[Incumbent], Assignment]) -> None:
    """Descend from `start`, which need not fit. `solve_narrow` gives the best that fits, or else the smallest."""
    problem = state.problem
    random = np.random.default_rng(0)
    neighbours: list[set[int]] = [set() for _ in problem.sizes]
    for scope in problem.scopes:
        if len(scope) == 2:
            neighbours[scope[0]].add(scope[1])
            neighbours[scope[1]].add(scope[0])
    # A forbidden entry costs more than any finite plan, so that a plan with fewer of them counts as better.
    ceiling = 2 * len(problem.scopes) * (float(problem.cost[problem.cost < inf].max(initial=0)) or 1.0)
    softened = problem.conditioned({}, ceiling)

    def badness(assignment: Assignment) -> tuple[float, float]:
        return max(assignment.usage - state.limit, 0), assignment.cost

    current, failures, restarts, visited = softened.evaluate(start), 0, 0, 0
    while not state.finished and restarts <= RESTARTS and (visited < MAX_TERMS or state.deadline < inf):
        fixed = {node: int(current.choices[node]) for node in _cutset(neighbours, random)}
        piece = Incumbent(problem.conditioned(fixed, ceiling), state.limit, state.tolerance, state.deadline)
        choices = solve_narrow(piece).choices.copy()
        choices[list(fixed)] = list(fixed.values())
        state.offer(choices)
        found = softened.evaluate(choices)
        failures = 0 if badness(found) < badness(current) else failures + 1
        if badness(found) <= badness(current):
            current = found
        if failures == PATIENCE:
            current, failures, restarts = softened.evaluate(random.integers(problem.sizes)), 0, restarts + 1
        visited += len(problem.scopes)


def _cutset(neighbours: list[set[int]], random: np.random.Generator) -> list[int]:
    """Random nodes, mostly of high degree, without which the graph has treewidth 2 at most."""
    left = {node: set(others) for node, others in enumerate(neighbours)}
    candidates = np.argsort(random.random(len(left)) * [len(others) for others in neighbours]).tolist()
    narrow = [node for node, others in left.items() if len(others) <= 2]
    cut = []
    while left:
        eliminated = bool(narrow)
        node = (narrow or candidates).pop()
        if (others := left.pop(node, None)) is None:
            continue
        if not eliminated:
            cut.append(node)
        for other in others:
            left[other].remove(node)
            if eliminated:
                left[other] |= others - {other}
            if len(left[other]) <= 2:
                narrow.append(other)
    return cut
