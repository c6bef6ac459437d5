import json
from dataclasses import replace

import numpy as np
import pytest

from mesh import InputError
from planner.frontend.tracing import trace
from strategy import Layout, Recipe, Schedule, Shard, Strategy
from strategy.unsharded import unsharded_plan
from support.small_plans import GIB, decoder_graph, mlp_arrays, mlp_loss, mlp_plan, with_figures


def test_strategies_count_the_slices_of_each_input():
    plan = mlp_plan()
    assert plan.strategy("up") == Strategy(0, [[2, 1], [1, 2]])
    assert plan.strategy("relu") == Strategy(0, [[2, 2]])
    assert plan.strategy("down") == Strategy(1, [[1, 2], [2, 1]])
    with pytest.raises(InputError, match="Did you mean 'down'"):
        plan.strategy("dwon")


def test_every_op_has_a_strategy_in_the_dimensions_that_it_sees():
    graph = decoder_graph("gpt2")
    strategies = unsharded_plan(graph).strategies
    for node in graph.nodes:
        assert strategies[node.name] == Strategy(0, [[1] * len(operand.axes) for operand in node.inputs])


def test_a_weights_layout_includes_zero_3():
    plan = mlp_plan()
    assert plan.layout("up") == Layout(((0,), (1,)))
    assert plan.layout("down").to_placements([12, 4], plan.stages[plan.stage_of_weight("down")].mesh) == (Shard(0),)
    with pytest.raises(InputError, match="no weight 'upp'. Did you mean 'up'"):
        plan.layout("upp")


def test_figures():
    plan = with_figures(mlp_plan())
    assert (plan.parameters, plan.step_seconds, plan.tokens_per_second, plan.mfu, plan.gap) == (120, 2, 4, 0.4, 0.0025)
    assert with_figures(unsharded_plan(decoder_graph()), [20]).tokens_per_second == 4 * 6 / 2
    assert repr(plan) == "Plan('mlp' on 4xh100+4xa100-40gb, devices=6, stages=2, predicted step 2 s)"


@pytest.mark.parametrize(
    ("peaks", "stage", "fits"), [((40, 30), 1, True), ((70, 30), 0, True), ((70, 38), 1, False), ((75, 20), 0, False)]
)
def test_the_fullest_device_is_judged_by_its_own_capacity_and_headroom(peaks, stage, fits):
    plan = with_figures(mlp_plan(), peaks)
    capacity = plan.cluster.groups[stage].gpu.memory_bytes
    assert (plan.peak_bytes, plan.device_bytes, plan.fits) == (peaks[stage] * GIB, capacity, fits)


def test_a_plan_without_a_prediction_says_so():
    plan = mlp_plan()
    with pytest.raises(InputError, match="no prediction"):
        _ = plan.step_seconds
    assert plan.gap is None
    assert plan.to_dict()["fits"] is None
    assert "gap" not in plan.to_dict()


def test_to_dict_is_json_with_the_documented_keys():
    plan = with_figures(mlp_plan())
    data = plan.to_dict()
    assert json.loads(json.dumps(data, allow_nan=False)) == data
    for key in ("parameters", "step_seconds", "tokens_per_second", "mfu", "peak_bytes", "device_bytes", "fits", "gap"):
        assert data[key] == getattr(plan, key)
    assert (data["devices"], data["search_seconds"], data["recipe"]["step_seconds"]) == (6, 0.5, 2.5)
    assert [stage["devices"] for stage in data["stages"]] == [[0, 1, 2, 3], [5, 4]]
    assert data["stages"][0]["mesh"] == {"data": 2, "tensor": 2}
    unbounded = replace(plan, search=plan.search._replace(gap=np.inf, recipe=None, recipe_seconds=None)).to_dict()
    assert (unbounded["gap"], unbounded["recipe"]) == (None, None)


def test_a_recipes_flags_leave_out_plain_values():
    assert Recipe().flags == "--dp 1"
    recipe = Recipe(dp=2, pp=4, micro_batch=2, sequence_parallel=True, schedule=Schedule.ZERO_BUBBLE)
    assert recipe.flags == "--dp 2 --pp 4 --micro-batch 2 --sequence-parallel --schedule zero-bubble"


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(("batch", "seq"), [(4, 6), (3, 6), (1, 4), (2, 2)])
def test_the_same_job_passes_at_smaller_sizes(family, batch, seq):
    plan = unsharded_plan(decoder_graph(family))
    assert plan.require_graph(replace(decoder_graph(family, batch, seq), name="renamed")) is None


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        ({"batch": 5}, "batch size of at most 4, not 5"),
        ({"seq": 7}, "sequence length of at most 6, not 7"),
        ({"dtype": "float32"}, "another dtype.*bfloat16, not float32"),
        ({"forward_only": True}, "forward-only"),
        ({"trainable": "*mlp*"}, "other trainable weights.*lm_head.weight only in the plan"),
        ({"lora_rank": 2}, "another model.*only in this job"),
        ({"padded": True}, "inputs.*attention_mask"),
        ({"family": "gpt2"}, "another model, small-llama"),
        ({"config": (("intermediate_size", 24),)}, r"another model.*\(20, 48\), not \(24, 48\)"),
        ({"config": (("rms_norm_eps", 0.1),)}, "another model.*'eps': 0.1"),
        ({"config": (("rope_theta", 77.0),)}, "another model.*constant.*other values"),
        ({"config": (("hidden_act", "relu"),)}, "another model"),
    ],
)
def test_another_job_is_refused_by_its_difference(job, cause):
    with pytest.raises(InputError, match=cause):
        unsharded_plan(decoder_graph()).require_graph(decoder_graph(**job))


def test_other_code_on_the_same_weights_is_refused():
    def doubled(params, batch):
        return mlp_loss(params, {**batch, "y": 2 * batch["y"]})

    with pytest.raises(InputError, match="another model"):
        mlp_plan().require_graph(trace(doubled, *mlp_arrays()))
