"""Graphs that can be eliminated exactly: prices first, then whatever closes the gap that they leave."""

import numpy as np

from planner.solver.frontier import close_gap
from planner.solver.incumbent import Incumbent
from planner.solver.problem import restored
from planner.solver.sweep import Bracket, sweep

HUB_EDGES = 32


def solve_narrow(state: Incumbent) -> Bracket:
    bracket = sweep(state)
    if not state.finished:
        edges = np.bincount(np.append(state.problem.row_node, state.problem.column_node)) - 2  # less its own term
        if edges.max() < HUB_EDGES or not _branch(state, int(edges.argmax())):
            close_gap(state, bracket)
    return bracket


def _branch(state: Incumbent, hub: int) -> bool:
    """Solve each choice of a hub apart. Each has a best price of its own, and what the hub tied together may repeat.

    False if no exact order is found for what is left without the hub.
    """
    branches: list[tuple[Incumbent, Bracket, int]] = []
    for choice in range(state.problem.sizes[hub]):
        if state.finished:
            return True
        if (branch := state.subproblem(state.problem.conditioned({hub: choice}))) is None:
            return False
        branch.to_beat = state.best_cost
        branches.append((branch, sweep(branch), choice))
        _report(state, branch, hub, choice)
    for branch, bracket, choice in sorted(branches, key=lambda entry: entry[0].bound):
        branch.to_beat = state.best_cost
        if not branch.finished:
            close_gap(branch, bracket)
            _report(state, branch, hub, choice)
    state.prove(min(branch.bound for branch, _, _ in branches))
    return True


def _report(state: Incumbent, branch: Incumbent, hub: int, choice: int) -> None:
    if branch.best:
        state.offer(restored(branch.best.choices, {hub: choice}))
