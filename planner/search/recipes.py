"""Uniform recipes: the same search, with every layer held to one DP x TP x PP x CP x EP split and one ZeRO level."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from heapq import heappop, heappush
from itertools import count, product

import numpy as np

from planner.cost.kernels import graph_flops
from planner.cost.replay import issue_seconds
from planner.search.bounds import reserve_bytes
from planner.search.columns import Floats, Ints
from planner.search.cuts import balanced_lengths, even_lengths, runs
from planner.search.finalists import Finalist, Findings, objective_of, simulated
from planner.search.menus import Role
from planner.search.policy import Policy
from planner.search.problem import CONTEXT_AXIS, DATA_AXIS, Problem
from planner.search.screen import MODES, Screen
from planner.search.space import Arrangement, Pipeline, Space
from planner.search.stages import Outline, SolvedStage, StageSolver
from strategy.plan import Recipe
from strategy.recompute import Recompute
from strategy.schedule import Schedule
from strategy.stack import Selective

Settings = tuple[Arrangement, Pipeline, Policy, Recompute]

_BATCH = 24  # arrangements priced together
_NEAR = 0.03  # recipes this close to the best objective are simulated too
_EFFORT = 2500  # ops simulated in recipes that fit, though never fewer than two of those
_MISSES = 10  # recipes that turn out not to fit
_DOUBT = 1.03  # of the search's memory model: a recipe that misses by less is left to the simulator
_REPLAYED = np.array([0, 0.25, 1])  # about this share of the forward kernels runs again, in each of MODES
_UNFUSED_SHARE = 0.7  # at least this share of the ops' kernels is left after lowering has fused some
_WAITING_SHARE = 0.05  # of the device's time, which orders the recipes that the host holds back equally
_TINY_PRICE = 1e-7  # too small to change a choice, so that its effect on the cost gives the bytes


def recipe_outline(
    problem: Problem, arrangement: Arrangement, pipeline: Pipeline, policy: Policy, mode: Recompute
) -> Outline:
    chunks = runs(_chunk_lengths(problem, len(arrangement.stages) * pipeline.virtual_stages))
    modes = [mode] * len(problem.blocks)
    if mode is Recompute.SELECTIVE and problem.constraints.stack.selective is Selective.LAYERS:
        modes = [Recompute.NONE if block % 2 else Recompute.FULL for block in range(len(modes))]
    return Outline(arrangement, pipeline, chunks, modes, policy)


def _chunk_lengths(problem: Problem, parts: int) -> list[int]:
    if problem.constraints.stack.balances_stages:
        graph = problem.graph
        blocks = ([node for node in nodes if graph.nodes[node].op != "attention"] for nodes in problem.blocks.ranges)
        return balanced_lengths([graph_flops(graph, nodes) for nodes in blocks], parts)
    return even_lengths(len(problem.blocks), parts)


def _fastest_stages(solver: StageSolver, outline: Outline) -> list[SolvedStage]:
    solved = [solver.solve(outline, stage, None) for stage in range(len(outline.arrangement.stages))]
    return [stage for stage in solved if stage]  # without a limit or pins, every stage has a solution


def _recipe(problem: Problem, arrangement: Arrangement, pipeline: Pipeline, policy: Policy, mode: Recompute) -> Recipe:
    replicas, data, context, tensor = arrangement.columns[0].site.shape
    return Recipe(
        dp=replicas * data,
        tp=tensor,
        pp=len(arrangement.stages),
        cp=context,
        ep=data if policy.expert_parallel else 1,
        zero=policy.zero or 0,
        micro_batch=-(-problem.graph.batch_size // (replicas * data * arrangement.micro_batches)),
        virtual_stages=pipeline.virtual_stages,
        sequence_parallel=bool(policy.sequence_parallel),
        recompute=mode,
        schedule=pipeline.schedule,
    )


def realised(problem: Problem, solver: StageSolver, outline: Outline) -> Finalist:
    """A recipe's plan is its fastest, whether or not that fits."""
    recipe = _recipe(problem, outline.arrangement, outline.pipeline, outline.policy, outline.modes[0])
    return simulated(solver, outline, _fastest_stages(solver, outline), recipe)


def uniform_policies(problem: Problem) -> list[Policy]:
    given = problem.constraints
    levels = [given.zero] if given.zero is not None else range(4) if problem.is_training else [0, 3]
    sequence = [given.sequence_parallel] if given.sequence_parallel is not None else [False, True]
    experts = [given.ep > 1] if given.ep else [False, True][: 1 + problem.has_experts]
    return [Policy(True, split, level, False, routed) for split, level, routed in product(sequence, levels, experts)]


def has_recipe(problem: Problem, space: Space, arrangement: Arrangement, admits: Callable[[Recipe], bool]) -> bool:
    """Whether it is worth pricing."""
    settings = product(MODES, space.pipelines(arrangement), uniform_policies(problem))
    return any(admits(_recipe(problem, arrangement, pipeline, policy, mode)) for mode, pipeline, policy in settings)


def _to_beat(finalist: Finalist) -> float:
    """A step that is bound by the host takes longer than its objective, so more recipes can beat it."""
    return max(finalist.objective, finalist.seconds / (1 + _NEAR))


class RecipeSearch:
    def __init__(self, screen: Screen, space: Space, solver: StageSolver) -> None:
        self._screen, self._space, self._solver, self._problem = screen, space, solver, screen.problem
        self._policies = uniform_policies(screen.problem)
        self._modes = MODES if screen.problem.is_training else MODES[:1]
        self._scratch = screen.scratch()
        blocks, routines = screen.problem.blocks, screen.problem.graph.analysis.routines
        kernels = np.array([(len(one.forward), len(one.backward), one.heavy) for one in routines]).reshape(-1, 3)
        self._kernels = np.array([kernels[blocks.ranges[example]].sum(axis=0) for example in blocks.examples])

    def _is_uniform(self, arrangement: Arrangement) -> bool:
        shapes = {column.site.shape for column in arrangement.columns}
        has_context = self._problem.roles[CONTEXT_AXIS] is Role.CONTEXT
        return len({(shape[0] * shape[1], *shape[2:]) for shape in shapes}) == 1 and (
            has_context or shapes.pop()[CONTEXT_AXIS] == 1
        )

    def run(self, bounded: Sequence[tuple[float, Arrangement]], findings: Findings) -> None:
        """`bounded` has a lower bound for each arrangement, in rising order."""
        waiting = [pair for pair in reversed(bounded) if self._is_uniform(pair[1])]
        ranked: list[tuple[float, int, Settings]] = []
        order, misses, found = count(), 0, 0
        enough = max(2, _EFFORT // (len(self._problem.menus) + 100))
        solves_left = 8 * enough
        best = min((_to_beat(one) for one in findings.fitting if one.recipe), default=np.inf)
        while misses < _MISSES and found < enough and not findings.is_out_of_time:
            target = min(ranked[0][0] if ranked else np.inf, best * (1 + _NEAR))
            if waiting and waiting[-1][0] < target:
                batch = [waiting.pop()[1] for _ in range(_BATCH) if waiting and waiting[-1][0] < target]
                for objective, recipe in self._ranked(batch):
                    if not findings.admits or findings.admits(_recipe(self._problem, *recipe)):
                        heappush(ranked, (objective, next(order), recipe))
            elif ranked and ranked[0][0] <= target:
                bound, _, recipe = heappop(ranked)
                outline = recipe_outline(self._problem, *recipe)
                objective = objective_of(outline, _fastest_stages(self._solver, outline))
                if objective > bound * (1 + _NEAR) and solves_left:  # the blocks' ends were dearer than they seemed
                    heappush(ranked, (objective, next(order), recipe))
                    solves_left -= 1
                    continue
                finalist = realised(self._problem, self._solver, outline)
                findings.add(finalist)
                misses, found = misses + (not finalist.fits), found + finalist.fits
                best = min(best, _to_beat(finalist)) if finalist.fits else best
            else:
                return

    def _ranked(self, arrangements: Sequence[Arrangement]) -> Iterator[tuple[float, Settings]]:
        screen = self._screen
        columns = np.unique(np.concatenate([screen.columns_of(one) for one in arrangements]))
        price = _TINY_PRICE / screen.columns.usable_bytes[columns, None]
        policies = [policy for policy in self._policies for _ in range(3)]
        prices = price * np.tile([0, 1, 1], len(self._policies))
        in_flight = np.broadcast_to(np.tile([0.0, 0.0, 1.0], len(self._policies)), prices.shape)
        costs = screen.least_costs(columns, prices, in_flight, policies, self._modes)
        seconds, fixed, held = costs[..., ::3], *(np.diff(costs)[..., at::3] / price for at in (0, 1))
        for arrangement in arrangements:
            own = np.searchsorted(columns, screen.columns_of(arrangement))
            each = [array[:, :, own].transpose(2, 3, 0, 1) for array in (seconds, fixed, held)]
            for pipeline in self._space.pipelines(arrangement):
                objectives = self._objectives(arrangement, pipeline, *each)
                for index, mode in zip(*np.nonzero(np.isfinite(objectives)), strict=True):
                    settings = (arrangement, pipeline, self._policies[index], self._modes[mode])
                    if self._is_distinct(*settings):
                        yield float(objectives[index, mode]), settings

    def _is_distinct(self, arrangement: Arrangement, pipeline: Pipeline, policy: Policy, mode: Recompute) -> bool:
        """Leaves out what the flags forbid, and settings that change nothing on this mesh."""
        given, shape = self._problem.constraints, arrangement.columns[0].site.shape
        if mode is not (given.recompute or mode) and self._problem.is_training:
            return False
        if pipeline.schedule is Schedule.ZERO_BUBBLE and mode is not (given.recompute or Recompute.NONE):
            return False
        is_idle = {
            "sequence_parallel": policy.sequence_parallel
            and (shape[-1] == 1 or self._problem.graph.sequence_length == 1),
            "zero": policy.zero and shape[0] * shape[1] * shape[2] == 1,
            "ep": policy.expert_parallel and shape[DATA_AXIS] == 1,
        }
        return not any(idle and getattr(given, flag) is None for flag, idle in is_idle.items())

    def _issuing_seconds(self, arrangement: Arrangement, counts: Ints) -> Floats:
        """[stage, mode]: roughly the host's time for a micro-batch, given the stages' counts of each kind of block."""
        problem, site = self._problem, arrangement.columns[0].site
        is_whole_job = len(arrangement.stages) == site.mesh.size == 1
        forward, backward, products = (counts @ self._kernels).T
        collectives = products * sum(size > 1 for size in site.shape[CONTEXT_AXIS:])
        kernels = (forward + backward + collectives)[:, None] + forward[:, None] * _REPLAYED[: len(self._modes)]
        kernels = kernels * _UNFUSED_SHARE
        return np.asarray(kernels * issue_seconds(problem.graph, problem.constraints.stack, site.gpu, is_whole_job))

    def _objectives(
        self, arrangement: Arrangement, pipeline: Pipeline, seconds: Floats, fixed: Floats, held: Floats
    ) -> Floats:
        """[policy, mode] from arrays of [stage, policy, kind, mode]. It is infinite where the recipe does not fit."""
        screen, blocks, stages = self._screen, self._problem.blocks, len(arrangement.stages)
        cuts = np.cumsum([0, *_chunk_lengths(self._problem, stages * pipeline.virtual_stages)])
        counts = blocks.kind_counts(cuts[:-1], cuts[1:]).reshape(-1, stages, len(blocks.examples)).sum(axis=0)
        in_flight = counts * np.reshape(pipeline.in_flight(arrangement), (-1, 1))
        if pipeline.virtual_stages > 1:
            in_flight[-1, blocks.kinds[-1]] = 1
        columns = screen.columns_of(arrangement)
        reserve = (reserve_bytes(self._scratch[:, columns].T[:, None], held) * (counts > 0)[:, None, :, None]).max(
            axis=2
        )
        size = np.einsum("sk,spkm->spm", counts, fixed) + np.einsum("sk,spkm->spm", in_flight, held) + reserve
        fits = (size <= _DOUBT * screen.columns.usable_bytes[columns, None, None]).all(axis=0)
        busy = np.einsum("sk,spkm->spm", counts, seconds)
        if stages > 1:
            wires = screen.wire_seconds(arrangement)[np.arange(len(cuts) - 1) % stages, cuts[1:]]
            sent = wires.reshape(-1, stages).sum(axis=0)
            busy += (sent + np.roll(sent, 1))[:, None, None]
        # Where the host sets the pace, the recipes with the fewest kernels go first.
        issuing = self._issuing_seconds(arrangement, counts)[:, None]
        busy = np.maximum(busy, issuing + _WAITING_SHARE * busy)
        slack = arrangement.micro_batches - pipeline.bubble
        return np.where(fits, slack * busy.max(axis=0) + pipeline.bubble * busy.sum(axis=0), np.inf)
