from dataclasses import fields, replace
from functools import cache

import pytest

import planner
from mesh import InputError
from planner.search.cuts import balanced_lengths
from strategy.plan import Plan
from strategy.stack import OURS, STACKS, Stack
from support.running import assert_close, run_unsharded

BASE = Stack("base")  # our switches, without our lowering's fusions
TENSOR_PARALLEL = {"tp": 8, "sequence_parallel": True, "micro_batch": 2}


@cache
def graph():
    return planner.load("llama-3.2-1b", batch=16, seq=4096)


# Each switch, a recipe that shows it, and the signs of its effects on time and on memory, where they are certain.
SWITCHES = [
    ({"attention": "plain"}, {}, 1, 1),
    ({"attention": "flash-1"}, {}, 1, 0),
    ({"selective": "products"}, {"recompute": "selective"}, 1, -1),
    ({"selective": "layers"}, {"recompute": "selective"}, 1, -1),
    ({"replays_whole_blocks": True}, {"recompute": "full"}, 1, 0),
    ({"regathers_inputs": True}, TENSOR_PARALLEL, 1, -1),
    ({"wide_gradients": False}, {}, -1, -1),
    ({"fused_accumulation": True}, {}, -1, 0),
    ({"fused_elementwise": False}, {}, 1, 0),
    ({"fused_loss": False}, {}, 1, 1),
    ({"overlaps_weights": False}, {"zero": 3}, 1, 0),
    ({"overlaps_activations": True}, TENSOR_PARALLEL, -1, 0),
    ({"packs_shards": False}, TENSOR_PARALLEL, -1, None),
    ({"flattens_weights": True}, {"zero": 3}, 1, 0),
    ({"balances_stages": True}, {"pp": 4, "dp": 1}, -1, None),
    ({"bucket_bytes": 2**28}, {"zero": 3}, -1, 0),
    ({"host_seconds": 1e-3}, {}, 1, 0),
]


@pytest.mark.parametrize(("switch", "recipe", "time", "memory"), SWITCHES, ids=[str(one[0]) for one in SWITCHES])
def test_each_switch_moves_the_prediction_as_it_should(switch, recipe, time, memory):
    before, after = (planner.estimate(graph(), "8xh100", stack=s, **recipe) for s in (BASE, replace(BASE, **switch)))
    assert (after.step_seconds > before.step_seconds) - (after.step_seconds < before.step_seconds) == time
    assert memory in (None, (after.peak_bytes > before.peak_bytes) - (after.peak_bytes < before.peak_bytes))


def test_no_switch_goes_untested():
    assert {name for switch, *_ in SWITCHES for name in switch} == {one.name for one in fields(Stack)} - {"name"}


def test_the_search_makes_room_for_a_stack_that_stores_its_scores():
    ours, theirs = (planner.plan(graph(), "2xh100", memory="32GiB", pp=1, stack=s) for s in (OURS, "megatron"))
    assert ours.fits and theirs.fits and theirs.stack is STACKS["megatron"]
    assert any(block.recompute != "none" for block in theirs.chunks[0].blocks)
    assert all(block.recompute == "none" for block in ours.chunks[0].blocks)


@pytest.mark.parametrize("recompute", ["selective", "full"])
@pytest.mark.parametrize("stack", ["megatron", "torchtitan"])
def test_a_plan_for_another_stack_is_saved_whole_and_computes_the_same(stack, recompute):
    model = planner.open_model("tiny")
    small = model.graph(batch=2, seq=8, dtype="float32")
    plan = planner.estimate(small, "4xh100", tp=2, pp=2, sequence_parallel=True, recompute=recompute, stack=stack)
    loaded = Plan.from_proto(plan.to_proto())
    assert (loaded.stack, loaded.prediction) == (STACKS[stack], plan.prediction)
    assert f"as {stack} would run it" in str(loaded)
    params, batch = model.weights(small), model.batches(small)(0)
    found = planner.Trainer(loaded, params, device="cpu").outputs_and_gradients(batch)
    for ours, wanted in zip(found, run_unsharded(small, params, batch), strict=True):
        assert_close(ours, wanted)


def test_balanced_stages_are_never_empty():
    assert balanced_lengths([0, 1, 1, 1, 1, 1, 1, 2], 2) == [5, 3]
    assert balanced_lengths([0, 1, 1, 100], 4) == balanced_lengths([100, 1, 1, 0], 4) == [1, 1, 1, 1]


def test_a_plan_says_what_was_not_validated():
    plan = planner.estimate(graph(), "8xh100", stack="FSDP")
    assert plan.prediction.unvalidated == () and "likely within" in str(plan)
    assert "memory under fsdp is not validated" in plan.notes[-1]
    plan = planner.estimate(planner.load("tiny-moe", batch=8), "8xl40s")
    assert {"experts", "l40s", "meshplan's runtime across devices"} <= set(plan.to_dict()["unvalidated"])
    assert "not validated: experts" in str(plan)


def test_a_bad_stack_is_refused():
    with pytest.raises(InputError, match="Did you mean 'nanotron'"):
        planner.estimate(graph(), "8xh100", stack="nanotorn")
    for switch in ({"attention": "fast"}, {"fused_loss": "no"}, {"host_seconds": -1}):
        with pytest.raises(InputError, match=next(iter(switch))):
            Stack(**switch)
