"""Best-first search. Every candidate waits under a lower bound, and the one with the least is made more exact."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from heapq import heapify, heappop, heappush, nsmallest
from math import prod
from time import monotonic

import numpy as np

from mesh import InputError
from planner.cost.kernels import best_flops, graph_flops, main_dtype
from planner.search.bounds import COARSE_PRICES, FINE_PRICES, PricedBlocks
from planner.search.candidate import Candidate
from planner.search.constraints import Constraints
from planner.search.finalists import Finalist, Findings
from planner.search.policy import Policy
from planner.search.problem import CONTEXT_AXIS, Problem
from planner.search.recipes import RecipeSearch, has_recipe, realised, recipe_outline, uniform_policies
from planner.search.screen import Screen
from planner.search.space import Arrangement, Pipeline, Ranks, Space
from planner.search.stages import StageSolver
from planner.search.verdicts import does_not_fit, notes_on, require_room
from strategy.plan import Plan, Recipe, SearchReport
from strategy.recompute import Recompute

TARGET_GAP = 0.004
_TIE = 0.001
_NEAR = 0.04
_RUNNERS_UP = 3
_DOUBTFUL_MISS = 2
_PROMISING = 0.93  # of the best objective: a candidate that looks so good is solved out of turn
_BATCH = 64
_BATCHES = (_BATCH, 6)  # arrangements priced together, coarsely and finely
_EFFORT = 24_000  # ops solved exactly, after which the search stops with the gap that remains
_REFINEMENT_OVERHEAD = 60  # in ops
_LEAST_REFINEMENTS = 12


@dataclass(eq=False)
class _Waiting:
    bound: float
    arrangement: Arrangement
    pipeline: Pipeline
    candidate: Candidate | None = None
    pricings: int = 0  # how many sets of memory prices it has been bounded at

    def __post_init__(self) -> None:
        # A free axis can do what a data axis does. Where they tie, the plainer mesh goes first.
        shape = self.arrangement.columns[0].site.shape
        self._handicap = 1 + _TIE * (sum(size > 1 for size in shape) + (prod(shape[CONTEXT_AXIS:]) > 1))
        self.family = (len(self.arrangement.stages), self.pipeline.schedule)

    def __lt__(self, other: _Waiting) -> bool:
        return self.bound * self._handicap < other.bound * other._handicap


def _least_seconds(problem: Problem, ranks: Ranks) -> float:
    """The model's arithmetic at the devices' best rate."""
    cluster, dtype = problem.cluster, main_dtype(problem.graph)
    counts = np.bincount(cluster.group_ids[np.asarray(ranks)], minlength=len(cluster.groups))
    return graph_flops(problem.graph) / float(counts @ [best_flops(group.gpu, dtype) for group in cluster.groups])


def _explore(
    problem: Problem, space: Space, device_sets: Sequence[Ranks], findings: Findings, recipes: bool, free: bool
) -> bool:
    """Returns whether the flags allow any arrangement of these devices."""
    arrangements = [one for ranks in device_sets for one in space.arrangements(ranks) if space.pipelines(one)]
    if admits := findings.admits:
        arrangements = [one for one in arrangements if has_recipe(problem, space, one, admits)]
    if not arrangements:
        return False
    screen, policy = Screen(problem, arrangements, findings.memory_slack), Policy.of(problem.constraints)
    seconds, solver = screen.least_seconds(policy), StageSolver(screen, space)
    waiting: list[_Waiting] = []
    bounded = []
    for arrangement in arrangements:
        pipelines = space.pipelines(arrangement)
        bounds = screen.least_objectives(arrangement, seconds, pipelines)
        if np.isfinite(bounds[0]):
            bounded.append((min(bounds), arrangement))
            waiting += [_Waiting(bound, arrangement, one) for bound, one in zip(bounds, pipelines, strict=True)]
    if recipes:
        RecipeSearch(screen, space, solver).run(sorted(bounded, key=lambda pair: pair[0]), findings)
    if free:
        priced = [PricedBlocks(screen, seconds, policy, prices) for prices in (COARSE_PRICES, FINE_PRICES)]
        _BestFirst(priced, solver, waiting, findings).run()
    return bool(bounded)


class _BestFirst:
    def __init__(
        self, priced: Sequence[PricedBlocks], solver: StageSolver, waiting: list[_Waiting], findings: Findings
    ) -> None:
        self._priced, self._solver, self._waiting, self._findings = priced, solver, waiting, findings
        ops = len(priced[0].screen.problem.menus) + _REFINEMENT_OVERHEAD
        self._opened = 0
        self._refinements, self._most_refinements = 0, max(_LEAST_REFINEMENTS, _EFFORT // ops)
        heapify(waiting)

    def run(self) -> None:
        findings, waiting = self._findings, self._waiting
        while self._goes_on(1 / (1 + TARGET_GAP)):
            self._advance(findings.objective * (1 - _TIE))
        findings.bound = min([findings.bound, *(entry.bound for entry in waiting)])

        # The objective only approximates overlap and bubbles, so the best of other pipelines meet in the simulator.
        if findings.fitting:
            self._most_refinements = self._refinements + _RUNNERS_UP
        while self._goes_on(1 + _NEAR):
            if waiting[0].family in {one.family for one in findings.fitting if not one.recipe}:
                heappop(waiting)
            else:
                self._advance(findings.objective * (1 + _NEAR))

    def _goes_on(self, reach: float) -> bool:
        findings = self._findings
        has_effort = (
            self._refinements < self._most_refinements * (1 if findings.fitting else 4) and not findings.is_out_of_time
        )
        return (
            has_effort
            and min((entry.bound for entry in self._waiting[:_BATCH]), default=np.inf) < reach * findings.objective
        )

    def _next(self) -> tuple[_Waiting, bool]:
        """The least bound, or now and then the best plan in sight, which makes the others quick to bound."""
        waiting = self._waiting
        if self._opened >= _BATCH:
            self._opened = 0
            best = min((one for one in waiting if one.candidate), default=None)
            if best and best.bound < _PROMISING * self._findings.objective:
                waiting.remove(best)
                heapify(waiting)
                return best, True
        return heappop(waiting), False

    def _open(self, entry: _Waiting, worth_simulating: float) -> None:
        """Bounds it at the next set of prices, along with the others that will soon need those."""
        priced, batch = self._priced[entry.pricings], _BATCHES[entry.pricings]
        if not priced.has(entry.arrangement):
            alike = (one for one in self._waiting if one.pricings == entry.pricings and one.bound < worth_simulating)
            soon = [one.arrangement for one in nsmallest(4 * batch, alike) if not priced.has(one.arrangement)]
            priced.add([entry.arrangement, *soon[:batch]])
        entry.candidate = Candidate(priced, entry.arrangement, entry.pipeline, self._findings)
        entry.pricings += 1
        self._opened += 1

    def _advance(self, worth_simulating: float) -> None:
        findings, waiting = self._findings, self._waiting
        entry, is_out_of_turn = self._next()
        if is_out_of_turn and entry.pricings < len(self._priced):
            self._open(entry, worth_simulating)
        if entry.pricings < len(self._priced):
            self._open(entry, worth_simulating)
        elif entry.candidate and entry.candidate.cuts and entry.candidate.refine(self._solver, worth_simulating):
            self._refinements += 1
        elif entry.candidate and entry.candidate.cuts:  # solved in full
            findings.bound = min(findings.bound, entry.bound)
            return
        if entry.pipeline.virtual_stages > 1 and not self._priced[0].screen.problem.blocks.is_uniform:
            findings.bound = min(findings.bound, entry.bound)  # what follows takes its stages to be contiguous
        if entry.candidate and entry.candidate.cuts:
            entry.bound = max(entry.bound, entry.candidate.cuts.bound)
            heappush(waiting, entry)


def _search(problem: Problem, findings: Findings, recipes: bool, free: bool) -> Findings:
    space = Space(problem)
    whole, smaller = space.device_sets()
    is_allowed = _explore(problem, space, whole, findings, recipes, free)
    # Fewer devices have less memory still, unless the rest are smaller ones or they allow other recipes.
    if is_allowed and not findings.fitting and not findings.admits:
        smaller = smaller if len(whole) > 1 else []
    bounds = [_least_seconds(problem, ranks) for ranks in smaller]
    to_beat = max(findings.objective, min((one.seconds for one in findings.fitting), default=0.0))
    hopeful = [ranks for ranks, bound in zip(smaller, bounds, strict=True) if bound < to_beat]
    if findings.is_out_of_time:
        findings.bound = min([findings.bound, *bounds])
    elif not _explore(problem, space, hopeful, findings, recipes, free) and not is_allowed and free:
        raise _nothing_allowed(problem)
    return findings


def _nothing_allowed(problem: Problem) -> InputError:
    given, graph = problem.constraints, problem.graph
    if given.pins:
        cause = "The pins contradict each other, the ops' rules or the number of devices. Loosen or drop one."
    elif given.is_interleaved:
        cause = (
            "Interleaving needs a number of micro-batches that is a multiple of the stages. Change micro_batch or pp."
        )
    else:
        cause = f"Choose axes that divide each stage's devices, or give dp: the batch is only {graph.batch_size}."
    return InputError(f"No plan of {graph.name} on {problem.cluster} meets the constraints. {cause}")


def search(problem: Problem, seconds: float | None, device: str, started: float) -> Plan:
    given = problem.constraints
    require_room(problem)
    deadline = np.inf if seconds is None else started + seconds
    is_recipe_allowed = not (given.meshes or given.pins)
    findings = _search(problem, Findings(deadline), recipes=is_recipe_allowed, free=True)
    needed, usable = findings.least_bytes
    if not findings.fitting and usable < needed < _DOUBTFUL_MISS * usable:
        # The search adds up buffers that never coexist, so the simulator judges a near miss.
        findings = _search(problem, Findings(deadline, 1.01 * needed / usable), recipes=is_recipe_allowed, free=True)
    if not findings.fitting:
        raise does_not_fit(problem, needed, usable)
    recipe = findings.best_recipe
    if not is_recipe_allowed and not findings.is_out_of_time:
        plain = Problem(
            problem.graph, problem.cluster, Constraints(optimizer=given.optimizer, stack=given.stack), problem.min_plus
        )
        recipe = _search(plain, Findings(deadline), recipes=True, free=False).best_recipe
    best = min(findings.fitting, key=lambda one: (one.seconds, one.plan.devices.device_count))
    gap = max(0.0, float(findings.objective / findings.bound) - 1) if findings.bound else 0.0
    report = SearchReport(gap, monotonic() - started, device, recipe and recipe.recipe, recipe and recipe.seconds)
    return replace(best.plan, search=report, notes=notes_on(problem, best.plan))


def best_recipe(problem: Problem, seconds: float, admits: Callable[[Recipe], bool] | None = None) -> Finalist | None:
    """The fastest uniform recipe that fits, among those that the constraints and `admits` allow."""
    return _search(problem, Findings(monotonic() + seconds, admits=admits), recipes=True, free=False).best_recipe


def estimate(problem: Problem) -> Finalist:
    """The plan of the one recipe that the constraints spell out in full."""
    space = Space(problem)
    arrangements = [one for one in space.arrangements(space.device_sets()[0][0]) if space.pipelines(one)]
    if not arrangements:
        raise _nothing_allowed(problem)
    (policy,), mode = uniform_policies(problem), problem.constraints.recompute or Recompute.NONE
    arrangement = min(arrangements, key=lambda one: len(set(map(len, one.stages))))
    outline = recipe_outline(problem, arrangement, space.pipelines(arrangement)[0], policy, mode)
    finalist = realised(problem, StageSolver(Screen(problem, [arrangement]), space), outline)
    return finalist._replace(plan=replace(finalist.plan, notes=notes_on(problem, finalist.plan)))
