"""The solver's entry points, and the order in which its methods are tried."""

from collections.abc import Hashable
from dataclasses import dataclass
from math import inf, isnan
from time import monotonic

from mesh.errors import InputError
from planner.solver.graph import CostGraph
from planner.solver.incumbent import Incumbent
from planner.solver.narrow import solve_narrow
from planner.solver.problem import Assignment, Problem
from planner.solver.wide import solve_wide


@dataclass(frozen=True)
class Solution:
    choices: dict[Hashable, int]
    cost: float
    usage: float
    lower_bound: float  # no assignment within the limit costs less


class UndecidedError(InputError):
    """The graph is too wide to solve exactly, and the search neither found a plan nor proved that there is none."""


def solve(
    graph: CostGraph, limit: float | None = None, *, tolerance: float = 1e-3, seconds: float | None = None
) -> Solution | None:
    """The cheapest choices whose usage is at most `limit`, or None if it is proven that no finite ones fit.

    The search stops at `cost <= lower_bound * (1 + tolerance)`, or sooner when its effort or `seconds` run out.
    """
    if not 0 <= tolerance < inf or (seconds is not None and not seconds >= 0) or (limit is not None and isnan(limit)):
        raise InputError(
            f"Cannot solve with {limit=}, {tolerance=} and {seconds=}. Give numbers, the last two zero or more."
        )
    deadline = inf if seconds is None else monotonic() + seconds
    limit = inf if limit is None else float(limit)
    listing = graph.listing()
    if not listing.keys:
        return Solution({}, 0.0, 0.0, 0.0) if limit >= 0 else None
    state = Incumbent.start(Problem.from_listing(listing), limit, tolerance, deadline)
    if (best := _decide(state)) is None:
        return None
    choices = dict(zip(listing.keys, best.choices.tolist(), strict=True))
    return Solution(choices, best.cost, best.usage, min(state.bound, best.cost))


def least_usage(graph: CostGraph) -> float:
    """The smallest usage of any choices of finite cost, or inf if there are none. On a wide graph, the least found."""
    listing = graph.listing()
    if not listing.keys:
        return 0.0
    problem = Problem.from_listing(listing)
    # Shifting a table leaves the best choices as they are, and makes a usage that is negative a valid cost.
    tables = [(table[..., 0] - min(table.min(), 0), None) for table in problem.tables(problem.priced([inf]))]
    best = _decide(Incumbent.start(Problem(problem.sizes, problem.scopes, problem.table_of, tables), inf, 0.0, inf))
    return inf if best is None else problem.evaluate(best.choices).usage


def _decide(state: Incumbent) -> Assignment | None:
    (solve_narrow if state.circuit.order.exact else solve_wide)(state)
    if state.best is None and state.bound < inf:
        raise UndecidedError(
            "The graph is too wide to search in full, and no plan was found, though one may exist. "
            "Raise the limit, or forbid fewer choices."
        )
    return state.best
