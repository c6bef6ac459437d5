"""Graphs too wide to eliminate: a bound from mini-buckets, and a plan from exact solves of narrow pieces."""

from math import inf

import numpy as np

from planner.solver.incumbent import TERM_EFFORT, Incumbent
from planner.solver.narrow import solve_narrow
from planner.solver.problem import Assignment, restored
from planner.solver.sweep import extremes, sweep, try_prices

PRICE_STEPS = (8.0, 2.0, 1.2)  # the ratio between neighbouring prices, round by round
PATIENCE = 12  # pieces in a row that may fail to improve a plan, before the next start
RANDOM_STARTS = 2
PIECE_EFFORT = 8 * TERM_EFFORT  # for each term: a piece needs an elimination order of its own


def solve_wide(state: Incumbent) -> None:
    cheap, small, _ = extremes(state)
    if not state.finished and not state.fits(cheap) and 0 < state.limit < inf:
        _raise_bound(state, (state.bound or 1.0) / state.limit)
    if not state.finished:
        _descend(state, [state.best or small, cheap])


def _raise_bound(state: Incumbent, price: float) -> None:
    """Close in on the best price by the bounds alone: what mini-buckets decode tells nothing of their slope."""
    for step in PRICE_STEPS:
        prices = price * step ** np.arange(-2, 3)
        inside, at, _ = try_prices(state, prices)
        state.offer(state.circuit.decode(inside, at))
        price = prices[at]
        if state.finished:
            return


def _descend(state: Incumbent, starts: list[Assignment]) -> None:
    """Hold some nodes still and solve the rest, again and again. The starts need not fit."""
    problem, random = state.problem, np.random.default_rng(0)
    neighbours: list[set[int]] = [set() for _ in problem.sizes]
    for scope in problem.scopes:
        neighbours[scope[0]].update(scope[1:])
        neighbours[scope[-1]].update(scope[:-1])
    # A forbidden entry costs more than any finite plan, so that a plan with fewer of them counts as better.
    ceiling = 2 * len(problem.scopes) * (float(problem.cost[problem.cost < inf].max(initial=0)) or 1.0)
    softened = problem.conditioned({}, ceiling)

    def badness(assignment: Assignment) -> tuple[float, float]:
        return max(assignment.usage - state.limit, 0), assignment.cost

    for choices in [start.choices for start in starts] + [random.integers(problem.sizes) for _ in range(RANDOM_STARTS)]:
        current, failures, reserve = softened.evaluate(choices), 0, state.effort.left / 3
        while failures < PATIENCE and state.effort.left > reserve and not state.finished:
            state.effort.left -= PIECE_EFFORT * len(problem.scopes)
            fixed = {node: int(current.choices[node]) for node in _cutset(neighbours, random)}
            piece = state.subproblem(softened.conditioned(fixed))
            # While prices alone make progress, they make it far more cheaply.
            small = (solve_narrow if failures == PATIENCE - 1 else sweep)(piece).small
            found = softened.evaluate(state.offer(restored((piece.best or small).choices, fixed)).choices)
            failures = 0 if badness(found) < badness(current) else failures + 1
            current = min(found, current, key=badness)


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
