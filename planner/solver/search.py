"""The solver's entry points, and the order in which its methods are tried."""

from collections.abc import Hashable
from dataclasses import dataclass
from math import inf, isnan
from threading import Event
from time import monotonic

from mesh.errors import InputError
from planner.solver.graph import CostGraph
from planner.solver.incumbent import Effort, Incumbent, Progress, Record
from planner.solver.narrow import solve_narrow
from planner.solver.problem import Problem


@dataclass(frozen=True)
class Solution:
    """If the costs are integers, then so are `cost` and `lower_bound`."""

    choices: dict[Hashable, int]
    cost: float
    usage: float  # at its peak
    lower_bound: float  # no assignment within the limit costs less


class UndecidedError(InputError):
    """The graph is too wide to solve exactly, and the search neither found a plan nor proved that there is none."""


def solve(
    graph: CostGraph,
    limit: float | None = None,
    *,
    tolerance: float = 1e-3,
    seconds: float | None = None,
    stop: Event | None = None,
    progress: Progress | None = None,
) -> Solution | None:
    """The cheapest choices whose usage is at most `limit`, or None if it is proven that no finite ones fit.

    The search stops at `cost <= lower_bound * (1 + tolerance)`, or sooner when its effort or `seconds` run out or
    `stop` is set. On a wide graph `seconds` replaces the effort, and `progress(cost, bound)` is called now and then.
    """
    if not 0 <= tolerance < inf or (seconds is not None and not seconds >= 0) or (limit is not None and isnan(limit)):
        raise InputError(
            f"Cannot solve with {limit=}, {tolerance=} and {seconds=}. Give numbers, the last two zero or more."
        )
    effort = Effort(inf if seconds is None else monotonic() + seconds, stop or Event())
    limit = inf if limit is None else float(limit)
    listing = graph.listing()
    if not listing.keys:
        return Solution({}, 0, 0, 0) if limit >= 0 else None
    record = _decide(Problem.from_listing(listing), limit, tolerance, effort, progress)
    if (best := record.best) is None:
        return None
    choices = dict(zip(listing.keys, best.choices.tolist(), strict=True))
    if not record.problem.has_whole_costs:
        return Solution(choices, best.cost, best.usage, min(record.bound, best.cost))
    cost, usage = graph.evaluate(choices)
    return Solution(choices, cost, usage, min(_whole_bound(min(record.bound, best.cost)), cost))


def least_usage(graph: CostGraph) -> float:
    """The smallest usage of any choices of finite cost, or inf if there are none. On a wide graph, the least found."""
    listing = graph.listing()
    if listing.intervals:
        raise InputError("least_usage needs usage at all times. For a graph with intervals, solve under a limit.")
    if not listing.keys:
        return 0.0
    problem = Problem.from_listing(listing)
    # Shifting a table leaves the best choices as they are, and makes a usage that is negative a valid cost.
    tables = [(table[..., 0] - min(table.min(), 0), None) for table in problem.tables(problem.priced([inf]))]
    best = _decide(Problem(problem.sizes, problem.scopes, problem.table_of, tables), inf, 0.0, Effort(), None).best
    return inf if best is None else problem.evaluate(best.choices).usage


def _decide(problem: Problem, limit: float, tolerance: float, effort: Effort, progress: Progress | None) -> Record:
    if state := Incumbent.start(problem, limit, tolerance, effort):
        solve_narrow(state)
        return state
    from planner.solver.wide.driver import solve_wide  # Numba takes long to import

    record = Record(problem, limit, tolerance, effort)
    solve_wide(record, progress)
    if record.best is None and record.bound < inf:
        raise UndecidedError(
            "The graph is too wide to search in full, and no plan was found, though one may exist. "
            "Allow more seconds, raise the limit, or forbid fewer choices."
        )
    return record


def _whole_bound(bound: float) -> int:
    """Floats hold every integer up to 2⁵³. A bound above that may have been rounded up."""
    return int(bound if bound < 2**53 else bound * (1 - 1e-12))
