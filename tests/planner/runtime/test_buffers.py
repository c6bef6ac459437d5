"""Outputs named update:<parameter>, and batch norm's running statistics under a split batch."""

import random
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import planner
from mesh.errors import InputError
from planner import nn
from planner.runtime.trainer import TrainingError
from strategy.plan import Plan
from strategy.validation.graph import check_graph
from support.random_plans import random_plan
from support.running import assert_close, assert_copies_are_equal, not_emulated, trainer_on
from support.zoo import ZOO, normal


def network(p, b):
    y, mean, var = nn.batch_norm(nn.conv(b["x"], p["w"]), p["gain"], p["bias"], p["mean"], p["var"])
    updates = {"update:mean": mean, "update:var": var, "update:count": p["count"] + 1}
    return {"loss": np.tanh(y).mean(), "y": y, **updates}


def network_params():
    buffers = {"mean": np.zeros(4, np.float32), "var": np.ones(4, np.float32), "count": np.array(2**40)}
    return normal(w=(4, 3, 3, 3), gain=4, bias=4) | buffers


@not_emulated
@pytest.mark.parametrize("ranks", [2, 3])
def test_a_split_batch_gives_pytorchs_outputs_and_running_statistics(open_backends, ranks, tmp_path):
    """The batches of 5 and 2 rows leave uneven and empty shards."""
    torch = pytest.importorskip("torch")
    params = network_params()
    planner.plan(planner.trace(network, params, normal(x=(6, 3, 5, 5))), f"{ranks}xh100", dp=ranks).save(
        tmp_path / "a.pb"
    )
    plan = Plan.load(tmp_path / "a.pb")
    analysis = plan.graph.analysis
    norms = [index for index, node in enumerate(plan.graph.nodes) if node.op in ("moments", "batch_norm")]
    assert [analysis.batch.factors[index] in plan.choices[index] for index in norms] == [True, True]
    trainer = trainer_on(open_backends, plan, params, lr=0)
    theirs = {name: torch.tensor(value) for name, value in params.items()}
    for rows in (6, 5, 2):
        batch = normal(rows, x=(rows, 3, 5, 5))
        convolved = torch.nn.functional.conv2d(torch.tensor(batch["x"]), theirs["w"])
        y = torch.nn.functional.batch_norm(convolved, *map(theirs.get, ("mean", "var", "gain", "bias")), training=True)
        assert_close({"y": trainer.outputs_and_gradients(batch)[0]["y"]}, {"y": y.numpy()}, 1e-5)
        trainer.step(batch)
        for name in ("mean", "var"):
            np.testing.assert_allclose(trainer.parameters()[name], theirs[name], rtol=1e-5, atol=1e-6)
    assert trainer.parameters()["count"] == 2**40 + 3
    assert_copies_are_equal(trainer)


@not_emulated
def test_every_stage_gets_the_new_value_and_only_from_a_step_that_goes_through(open_backends):
    graph, params, batch = ZOO["running_statistics"]()
    plans = [random_plan(graph, random.Random(seed), 3, [(2,), (3,), (2, 2)]) for seed in range(6)]
    assert max(sum(graph.parameters["mean"] in stage.weights for stage in plan.stages) for plan in plans) > 1
    for plan in plans:
        trainer = trainer_on(open_backends, plan, params)
        outputs, gradients = trainer.outputs_and_gradients(batch)
        with pytest.raises(TrainingError):
            trainer.step({"x": batch["x"] * np.nan})
        assert gradients.keys() == {"w", "gain", "bias"}
        np.testing.assert_array_equal(trainer.parameters()["mean"], params["mean"])
        trainer.step(batch)
        np.testing.assert_array_equal(trainer.parameters()["mean"], outputs["update:mean"])
        assert not np.allclose(outputs["update:mean"], params["mean"])
        assert_copies_are_equal(trainer)


def test_an_update_may_be_any_view_input_or_constant():
    def model(p, b):
        loss = (b.reshape(2, 3) * p["w"]).sum() + p["flat"].reshape(3, 2).sum()
        return {"loss": loss, "update:square": p["square"].T, "update:flat": b, "update:ones": np.ones(2)}

    params, x = normal(w=3, square=(3, 3), flat=6, ones=2), np.arange(6, dtype=np.float32)
    graph = planner.trace(model, params, x, batch_axes=None)
    for seed in range(4):
        trainer = planner.Trainer(random_plan(graph, random.Random(seed), 2), params, device="cpu")
        trainer.step(x)
        for name, expected in {"square": params["square"].T, "flat": x, "ones": np.ones(2)}.items():
            np.testing.assert_array_equal(trainer.parameters()[name], expected)


def test_batch_norm_and_updates_need_one_micro_batch():
    def counting(p, b):
        return {"loss": (b * p["w"]).sum(), "update:count": p["count"] + 1}

    graph = planner.trace(network, network_params(), normal(x=(6, 3, 5, 5)))
    assert "one micro-batch, because batch_norm.moments couples the rows" in str(planner.plan(graph, "2xh100"))
    graph = planner.trace(counting, normal(w=3, count=()), np.ones((4, 3), np.float32))
    assert "count is updated once a step" in graph.analysis.batching.obstacle


@pytest.mark.parametrize(
    ("updates", "message"),
    [
        ({"update:mena": 3}, "Did you mean"),
        ({"update:mean": 2}, "shape"),
        ({"update:mean": 3, "update:tied": 3}, "tied"),
    ],
)
def test_a_wrong_update_is_refused(updates, message):
    params = normal(w=3, mean=3)
    with pytest.raises(InputError, match=message):
        planner.trace(
            lambda p, b: {"loss": (b * p["w"]).sum()} | {name: b[0, :length] for name, length in updates.items()},
            params | {"tied": params["mean"]},
            np.ones((4, 3), np.float32),
        )


def test_a_buffer_never_trains():
    graph = planner.trace(network, network_params(), normal(x=(6, 3, 5, 5)), trainable="*")
    assert graph.trainable == {graph.parameters[name] for name in ("w", "gain", "bias")}
    with pytest.raises(InputError, match="frozen parameter"):
        check_graph(replace(graph, trainable=graph.trainable | {graph.parameters["mean"]}))
    with pytest.raises(InputError, match="assign op"):
        check_graph(replace(graph, outputs={**graph.outputs, "update:mean": graph.outputs["update:var"]}))


def test_the_example_learns_and_its_running_statistics_serve_for_evaluation():
    names = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "convnet.py"))
    assert names["plan"].devices.device_count == 4
    assert names["accuracy"] > 0.9
