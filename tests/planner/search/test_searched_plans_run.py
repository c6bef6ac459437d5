"""Whatever the search returns, the runtime executes, with the unsharded result."""

import numpy as np
import pytest

import planner
from mesh import ProcessMesh
from strategy.validation import validate
from support.running import run_unsharded


@pytest.mark.parametrize(
    ("cluster", "flags"),
    [
        ("4xh100", {}),
        ("4xcpu", {}),
        ("6xcpu", {"memory": "1100KiB"}),
        ("8xh100", {"dp": 2, "tp": 2, "cp": 2, "sequence_parallel": True, "zero": 3, "recompute": "selective"}),
        ("2x3xh100", {"dp": 6, "zero": 2}),
        ("3xh100", {"tp": 3, "recompute": "full"}),
        ("4x8xh100", {"dp": 4, "tp": 4, "pp": 2}),
        ("4xh100", {"dp": 2, "pp": 2, "virtual_stages": 2, "micro_batch": 1}),
        ("3xh100", {"pp": 3, "schedule": "zero-bubble", "micro_batch": 2}),
        ("5xcpu", {"stage_map": [2, 3], "schedule": "gpipe"}),
        ("6xcpu", {"mesh": ProcessMesh([3, 2], range(6))}),
    ],
)
def test_a_searched_plan_computes_the_unsharded_gradients(cluster, flags):
    model = planner.open_model("tiny")
    graph = model.graph(batch=8, seq=12, dtype="float32")
    weights, batch = model.weights(graph), model.batches(graph, text=None, seed=0)(0)
    plan = planner.plan(graph, cluster, **flags)
    validate(plan)
    outputs, gradients = planner.Trainer(plan, weights, device="cpu").outputs_and_gradients(batch)
    expected_outputs, expected = run_unsharded(graph, weights, batch)
    assert outputs["loss"] == pytest.approx(expected_outputs["loss"], rel=1e-5)
    for name, gradient in expected.items():
        assert np.linalg.norm(gradients[name] - gradient) <= 1e-4 * np.linalg.norm(gradient), name
