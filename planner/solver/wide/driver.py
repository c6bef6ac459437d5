"""The wide search from end to end: reduce, and then enumerate what is left or explore it on every core."""

import os
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import cache
from math import ceil, inf
from time import monotonic

import numpy as np

from planner.solver.graph import AVOIDED, Array
from planner.solver.incumbent import ROUNDING, Effort, Progress, Record
from planner.solver.problem import Problem
from planner.solver.wide.descent import Descent
from planner.solver.wide.enumeration import is_tiny, optimum
from planner.solver.wide.explorer import explore
from planner.solver.wide.landscape import Landscape
from planner.solver.wide.model import Model
from planner.solver.wide.reduction import reduce
from planner.solver.wide.relaxation import MARGIN, Relaxation
from planner.solver.wide.rewriting import Substitution

PASSES_OF_EFFORT = 400  # over the graph, allowed on top of the base when there is no deadline
REPORT_SECONDS = 0.2


def solve_wide(record: Record, progress: Progress | None) -> None:
    problem = record.problem
    if not problem.has_whole_costs or problem.cost.max() < AVOIDED:
        _search(record, problem.cost, lambda bound: bound, progress)
    else:
        _search_avoiding(record, progress)
    if record.best is None and record.bound < inf:  # merged nodes may have hidden the plainest way to fit
        record.offer(Model.of(problem, problem.cost, record.limit).leanest())


def _search_avoiding(record: Record, progress: Progress | None) -> None:
    problem = record.problem
    is_avoided = problem.cost >= AVOIDED
    _search(record, np.where(is_avoided, inf, problem.cost), lambda bound: min(bound, AVOIDED), progress)
    if record.best is None or (record.bound >= AVOIDED and not record.finished):
        # Floats cannot add small costs to such large ones. So each stands in as just more than all small ones together.
        ordinary = np.where(is_avoided, 0, problem.cost)
        unit = min(Model.of(problem, ordinary, inf).dearest * 2 + 2, AVOIDED)
        cost = np.where(is_avoided, problem.cost // AVOIDED * unit, ordinary)
        _search(record, cost, lambda bound: bound // unit * AVOIDED + bound % unit if bound < inf else inf, progress)


def _search(record: Record, cost: Array, true_bound: Callable[[float], float], progress: Progress | None) -> None:
    """Search with `cost` in place of the problem's. `true_bound` turns a bound on the one into a bound on the other."""
    problem, effort = record.problem, record.effort
    # Reductions round fractional usage. No plan may be lost to that, and the record refuses those that it lets in.
    used = problem.usage[problem.usage != 0]
    is_exact = (used % 1 == 0).all() or abs(record.limit) == inf
    slack = 0.0 if is_exact else ROUNDING * max(abs(record.limit), np.abs(used).max())
    model = Model.of(problem, cost, record.limit + slack)
    steps: list[Substitution] = []

    def keep(choices: Array) -> bool:
        for step in reversed(steps):
            choices = step.restore(choices)
        return record.offer(choices).usage <= record.limit

    def prove(bound: float) -> None:
        record.prove(true_bound(ceil(bound) if problem.has_whole_costs and bound < inf else bound))

    if not is_tiny(model):
        _compile(effort)
        if (reduced := reduce(model, lambda: effort.spent)) is None:
            prove(inf)
            return
        model, steps = reduced
    if is_tiny(model):
        choices, least = optimum(model)
        if least < inf:
            keep(choices)
        prove(least)
        return
    land = Landscape(model, record, keep, prove)
    land.offer(model.leanest())
    record.tolerance = max(record.tolerance, 10 * MARGIN)
    if effort.deadline == inf:
        effort.left += PASSES_OF_EFFORT * land.pass_effort
    else:
        effort.left = inf
    if not effort.spent:
        _explore(land, 1 if effort.deadline == inf else _cores(), progress)


def _explore(land: Landscape, threads: int, progress: Progress | None) -> None:
    with ThreadPoolExecutor(threads) as pool:
        try:
            running = {pool.submit(explore, land, seed) for seed in range(threads)}
            while running:
                done, running = wait(running, REPORT_SECONDS, FIRST_EXCEPTION)
                for one in done:
                    one.result()
                if progress:
                    progress(land.record.best_cost, land.record.bound)
        except BaseException:
            land.record.effort.deadline = -inf  # or the pool would wait for the other threads
            raise


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _compile(effort: Effort) -> None:
    """Compiling counts against the deadline, but leaves the search at least half of the time that it had."""
    had = effort.deadline - monotonic()
    _run_every_kernel()
    effort.deadline = max(effort.deadline, monotonic() + had / 2)


@cache
def _run_every_kernel() -> None:
    problem = Problem((2, 2), ((0,), (1,), (0, 1)), (0, 0, 1), [(np.zeros(2), None), (np.eye(2), None)])
    reduced = reduce(Model.of(problem, problem.cost, inf), lambda: False)
    assert reduced is not None
    land = Landscape(reduced[0], Record(problem, inf, 0.0, Effort()), lambda choices: True, lambda bound: None)
    relaxation = Relaxation(land, land.nodes)
    Descent(land, relaxation, np.random.default_rng(0)).filled(np.zeros_like(land.nodes), 1)
