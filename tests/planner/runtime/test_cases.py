"""Inputs that break other runtimes. "Same" means equal, within rounding, to one unsharded NumPy rank."""

import numpy as np
import pytest

import planner
from strategy.lowering import lower
from strategy.program import Call
from strategy.recompute import Recompute
from strategy.schedule import Pass
from support.random_plans import plan_by_size
from support.running import (
    assert_close,
    assert_copies_are_equal,
    assert_same_results,
    not_emulated,
    run_unsharded,
    trainer_on,
)
from support.zoo import ZOO, decoder, normal, traced

HEADS = {"hidden_size": 10, "head_dim": 6, "intermediate_size": 7, "vocab_size": 11}


def nodes_of(graph, op):
    return [index for index, node in enumerate(graph.nodes) if node.op == op]


def shard_sizes(trainer, name):
    weight = trainer.plan.graph.parameters[name]
    return [state.weights[weight].size for state in trainer.states.values() if weight in state.weights]


@not_emulated
@pytest.mark.parametrize(("ways", "rows"), [(2, [25129, 25128]), (8, [6283] * 7 + [6276])])
def test_a_vocabulary_of_50257_split_2_and_8_ways(open_backends, ways, rows):
    graph, params, batch = decoder("gpt2", n_embd=9, vocab_size=50257)
    batch["tokens"][0, :4] = batch["labels"][1, :4] = 0, rows[0] - 1, rows[0], 50256
    trainer = assert_same_results(open_backends, plan_by_size(graph, (50257, ways)), params, batch)
    assert shard_sizes(trainer, "transformer.wte.weight") == [9 * count for count in rows]


@not_emulated
@pytest.mark.parametrize(
    ("heads", "kv_heads", "splits", "held"),
    [
        pytest.param(8, 4, [(4, 4), (2, 2)], [1] * 8, id="4 KV heads split 8 ways, with their query groups"),
        pytest.param(8, 4, [(4, 8)], [2] * 4 + [0] * 4, id="4 KV heads split 8 ways, alone"),
        pytest.param(9, 9, [(9, 2)], [5, 4], id="9 heads on 2 devices"),
    ],
)
def test_heads_that_do_not_divide(open_backends, heads, kv_heads, splits, held):
    graph, params, batch = decoder("mistral", num_attention_heads=heads, num_key_value_heads=kv_heads, **HEADS)
    trainer = assert_same_results(open_backends, plan_by_size(graph, *splits), params, batch)
    assert shard_sizes(trainer, "model.layers.0.self_attn.q_proj.weight") == [count * 6 * 10 for count in held]


@not_emulated
@pytest.mark.parametrize(("rows", "ranks"), [(3, 2), (1, 2), (7, 8)])
def test_the_mean_of_uneven_and_empty_shards(open_backends, rows, ranks):
    graph, params, batch = traced(lambda p, b: (p["w"] * b["x"]).mean(), normal(w=4), normal(1, x=(rows, 4)))
    # A graph traced with one row has no such factor, so that row comes as the short batch of a larger plan.
    planned = planner.trace(lambda p, b: (p["w"] * b["x"]).mean(), params, normal(x=(max(rows, 3), 4)))
    trainer = trainer_on(open_backends, plan_by_size(planned, (max(rows, 3), ranks)), params)
    outputs, gradients = trainer.outputs_and_gradients(batch)
    assert outputs["loss"] == pytest.approx((params["w"] * batch["x"]).mean(), rel=1e-5)
    assert_close(gradients, {"w": batch["x"].mean(0) / 4})
    assert_same_results(open_backends, plan_by_size(graph, (rows, ranks)), params, batch)


@not_emulated
@pytest.mark.parametrize("zero", [0, 3])
def test_a_tied_embedding_and_head_on_different_stages_stay_equal(open_backends, zero):
    graph, params, batch = ZOO["gpt2"]()
    plan = plan_by_size(graph, (7, 2), cuts=nodes_of(graph, "attention"), micro_batches=2, zero=zero)
    trainer, table = trainer_on(open_backends, plan, params), "transformer.wte.weight"
    assert len(shard_sizes(trainer, table)) == 4
    for _ in range(3):
        trainer.step(batch)
        assert_copies_are_equal(trainer)
    assert (trainer.parameters()[table] != params[table]).all()


@not_emulated
def test_clipping_gradient_norms_3_and_4_on_two_stages_takes_the_global_norm_5(open_backends):
    batch = {"x": np.array([3, 0, 0], np.float32), "y": np.array([0, 4, 0], np.float32)}
    params = {"a": np.zeros(3, np.float32), "b": np.zeros(3, np.float32)}
    graph = planner.trace(lambda p, b: (p["a"] * b["x"]).sum() + (p["b"] * b["y"]).sum(), params, batch)
    plan = plan_by_size(graph, cuts=[2], optimizer="sgd")
    assert [len(stage.weights) for stage in plan.stages] == [1, 1]
    trainer = trainer_on(open_backends, plan, params, lr=1, max_norm=1)
    trainer.step(batch)
    assert trainer.gradient_norm == pytest.approx(5)
    assert_close(trainer.parameters(), {"a": batch["x"] / -5, "b": batch["y"] / -5})


@not_emulated
def test_dropout_of_a_half_with_and_without_recomputation(open_backends):
    graph, params, batch = decoder("gpt2", n_embd=9, embd_pdrop=0.5, attn_pdrop=0.5, resid_pdrop=0.5)
    plans = [plan_by_size(graph, (5, 2), recompute=how) for how in (Recompute.NONE, Recompute.FULL)]
    kept, remade = (assert_same_results(open_backends, plan, params, batch) for plan in plans)
    backward = lower(plans[1]).stages[0].passes[Pass.BACKWARD, 0].instructions
    assert any(isinstance(one.action, Call) and one.action.step.kernel == "attention" for one in backward)
    assert_close(remade.outputs_and_gradients(batch)[1], kept.outputs_and_gradients(batch)[1], 1e-6)
    kept.lr = 0
    assert kept.step(batch) != kept.step(batch), "each step draws a mask of its own"


@not_emulated
@pytest.mark.parametrize(
    "micro_batches", [pytest.param(8, id="8x1"), pytest.param(1, id="1x8"), pytest.param(3, id="3+3+2")]
)
def test_micro_batches_whose_rows_ignore_different_numbers_of_labels(open_backends, micro_batches):
    graph, params, batch = decoder("gpt2", batch=8, n_embd=9)
    for row in range(8):
        batch["labels"][row, : row % 6] = -100
    assert_same_results(open_backends, plan_by_size(graph, (8, 2), micro_batches=micro_batches), params, batch)


@not_emulated
@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_a_shorter_sequence_padded_left_or_right_and_a_short_last_batch(open_backends, family):
    sizes = {"n_embd": 9} if family == "gpt2" else HEADS
    graph, params, full = decoder(family, batch=5, seq=7, job={"padded": True, "dropout": False}, **sizes)
    trainer = trainer_on(open_backends, plan_by_size(graph, (5, 2), (7, 2), micro_batches=2), params)
    for rows, length in [(5, 3), (2, 7), (1, 4)]:
        short = {name: array[:rows, :length] for name, array in full.items()}
        short["attention_mask"] = np.ones_like(short["tokens"])
        own = decoder(family, batch=rows, seq=length, job={"padded": True, "dropout": False}, **sizes).graph
        expected = run_unsharded(own, params, short)
        for padding in {(0, 0), (7 - length, 0), (0, 7 - length)}:
            padded = {name: np.pad(array, [(0, 0), padding]) for name, array in short.items()}
            for found, wanted in zip(trainer.outputs_and_gradients(padded), expected, strict=True):
                assert_close(found, wanted)


@not_emulated
def test_a_loss_that_couples_the_rows_of_a_batch(open_backends):
    graph, params, batch = ZOO["contrastive"]()
    plan = planner.plan(graph, "2xh100", dp=2)
    assert plan.micro_batches == 1
    assert any("couples the rows" in note for note in plan.notes)
    assert_same_results(open_backends, plan, params, batch)


@not_emulated
def test_a_skip_connection_from_the_first_of_4_stages_to_the_last(open_backends):
    def model(p, b):
        first = b["x"] @ p["a"]
        return ((first @ p["b"] @ p["c"] @ p["d"] + first) ** 2).mean()

    graph, params, batch = traced(model, normal(**dict.fromkeys("abcd", (3, 3))), normal(1, x=(5, 3)))
    plan = plan_by_size(graph, (5, 2), cuts=nodes_of(graph, "einsum")[1:], micro_batches=3)
    assert [len(chunk.receives) for chunk in plan.chunks] == [0, 1, 1, 2]
    assert_same_results(open_backends, plan, params, batch)


@not_emulated
def test_a_forward_only_model_over_2_stages(open_backends):
    graph, params, batch = ZOO["gpt2_forward_only"]()
    plan = plan_by_size(graph, (11, 2), cuts=nodes_of(graph, "attention"), micro_batches=2)
    trainer = trainer_on(open_backends, plan, params)
    assert_close(trainer.forward(batch), run_unsharded(graph, params, batch)[0])
    assert {task.kind for stage in lower(plan).stages for task in stage.tasks} == {Pass.FORWARD}
    assert not any(state.masters or state.moments for state in trainer.states.values())


@not_emulated
def test_a_fused_qkv_tensor_indexed_with_a_list(open_backends):
    def model(p, b):
        fused = (b["x"] @ p["w"]).reshape(len(b["x"]), 7, 3, 2)
        return {"loss": (fused[..., [-2], :] ** 2).mean(), "keys": fused[..., [-2], :]}

    graph, params, batch = traced(model, normal(w=(4, 42)), normal(1, x=(5, 4)))
    trainer = assert_same_results(open_backends, plan_by_size(graph, (7, 2), (5, 2)), params, batch)
    assert_close(trainer.outputs_and_gradients(batch)[0], model(params, batch))
    assert shard_sizes(trainer, "w") == [96, 96, 72, 72]
