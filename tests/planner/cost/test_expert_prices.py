from dataclasses import replace

import numpy as np
import pytest

from mesh import Cluster
from planner.cost.kernels import graph_flops, slot_bytes, step_seconds, step_traffic, step_workspace, useful_flops
from planner.cost.prices import collective_seconds
from planner.cost.simulator import simulate
from planner.cost.site import Site
from planner.frontend.models import load
from strategy.lowering import lower
from strategy.ops.experts import INPUT_GRADIENTS, WEIGHT_GRADIENTS
from strategy.program import Call
from strategy.schedule import Pass, Schedule
from support.mixtures import experts_node, mixture, random_ids, split_plan
from support.random_plans import plan_by_size

TOKENS, K, EXPERTS, WIDTH, INNER = 24 * 16, 2, 8, 32, 48


def layer(**job):
    graph = mixture(random_ids(24, 16, K, EXPERTS), EXPERTS, width=WIDTH, inner=INNER, **job).graph
    return graph, graph.analysis.routines[experts_node(graph)]


def local_sizes(routine, ranks):
    sizes = list(routine.rule.sizes)
    for factor in routine.rule.joint[0]:
        sizes[factor] = np.ceil(sizes[factor] / ranks)
    return sizes


def test_experts_split_only_together_with_a_token_factor():
    rule = layer()[1].rule
    splits = {tuple(rule.sizes[factor] for factor in rule.split_by(entry)) for entry in rule.entries}
    assert splits == {(), (24,), (16,), (INNER,), (24, EXPERTS), (16, EXPERTS)}


@pytest.mark.parametrize(("job", "products"), [({}, 9), ({"trainable": "x"}, 6), ({"forward_only": True}, 3)])
def test_only_the_chosen_experts_count_as_work(job, products):
    assert useful_flops(layer(**job)[1]) == products * 2 * TOKENS * K * WIDTH * INNER


def test_mixtral_does_the_work_of_its_active_parameters():
    active = 46_702_792_704 - 32 * 6 * 3 * 4096 * 14_336 - 32_000 * 4096
    assert graph_flops(load("mixtral-8x7b", batch=2, seq=8)) == pytest.approx(6 * active * 16, rel=1e-3)


@pytest.mark.parametrize(("ranks", "share"), [(1, 1), (2, 1.25 / 2), (3, 1.25 * 3 / 8), (24, 1.25 / 8)])
def test_the_fullest_rank_saves_its_share_at_the_stated_imbalance(ranks, share):
    _, routine = layer()
    sizes, saved = local_sizes(routine, ranks), [routine.slots[slot] for slot in routine.saved]
    row_bytes = 4 * (WIDTH + 2 * INNER + 1) + 16
    assert sum(slot_bytes(routine, one, sizes, ranks) for one in saved if one.routed) == share * TOKENS * K * row_bytes


def test_arrays_of_sizes_are_priced_like_single_ones():
    _, routine = layer()
    gpu, counts = Cluster("1xh100").groups[0].gpu, np.array([1.0, 3, 8, 24])

    def prices(step, ranks):
        local = local_sizes(routine, ranks), ranks
        moved = sum((size for _, size in step_traffic(routine, step, *local)), 0 * ranks)
        return np.array([step_seconds(gpu, routine, step, *local), step_workspace(routine, step, *local), moved])

    for step in routine.forward + routine.backward:
        np.testing.assert_allclose(prices(step, counts).T, [prices(step, ranks) for ranks in counts])


def test_the_simulator_exposes_the_all_to_alls_and_holds_the_rows():
    graph, routine = layer()
    plan, sizes = split_plan(graph, (3, "be")), local_sizes(routine, 3)
    routed, plain = simulate(plan), simulate(split_plan(graph, (3, "b")))
    link = Site(plan.cluster, plan.stages[0].mesh).link((0,))
    moves = [move for step in routine.forward + routine.backward for move in step_traffic(routine, step, sizes, 3)]
    assert routed.exposed_seconds >= sum(collective_seconds(*move, link) for move in moves) > 0
    more_rows = TOKENS * K * 1.25 * 3 / 8 - TOKENS * K / 3
    assert routed.memory[0].activations - plain.memory[0].activations == more_rows * (4 * (WIDTH + 2 * INNER + 1) + 16)


def test_the_zero_bubble_schedule_can_defer_the_gradients_of_the_weights():
    graph = load("tiny-moe", batch=2, seq=4)
    plan = plan_by_size(graph, cuts=[experts_node(graph) + 1], micro_batches=2)
    passes = lower(replace(plan, schedule=Schedule.ZERO_BUBBLE)).stages[1].passes
    _, urgent, deferred = (
        {one.action.step.kernel for one in passes[kind, 1].instructions if isinstance(one.action, Call)}
        for kind in Pass
    )
    assert INPUT_GRADIENTS in urgent - deferred and WEIGHT_GRADIENTS in deferred - urgent
