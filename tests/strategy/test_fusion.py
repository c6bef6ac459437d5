"""Lowering's peephole passes take instructions away and leave the results."""

from collections import Counter

import numpy as np
import pytest
from ml_dtypes import bfloat16

import planner
from cuda_kernels import open_backend
from cuda_kernels.gpu import einsum as cuda_einsum
from planner.cost.simulator import simulate
from strategy import lowering
from strategy.program import Call
from strategy.unsharded import unsharded_plan
from support.emulator import EMULATOR
from support.running import assert_close, run_unsharded
from support.small_plans import decoder_graph
from support.zoo import ZOO, normal


def kernels_of(plan):
    """How many instructions of each kind its passes have. A call that adds its result to a sum gets a plus."""
    actions = [one.action for phase in lowering.lower(plan).stages[0].passes.values() for one in phase.instructions]
    return Counter(a.step.kernel + "+" * a.adds if isinstance(a, Call) else type(a).__name__ for a in actions)


def unfused(function, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lowering, "Fusion", lambda micro_batches: lambda passes: passes)
        return function(*arguments)


def assert_same_as_unfused(graph, params, batch, limit=1e-5):
    found, expected = run_unsharded(graph, params, batch), unfused(run_unsharded, graph, params, batch)
    for pair in zip(found, expected, strict=True):
        assert_close(*pair, limit)


def kernels_checked(model, params, batch, limit=1e-5):
    graph = planner.trace(model, params, batch)
    assert_same_as_unfused(graph, params, batch, limit)
    return kernels_of(unsharded_plan(graph))


@pytest.mark.parametrize("name", ZOO)
def test_every_model_keeps_its_results(name):
    assert_same_as_unfused(*ZOO[name](), limit=0.03 if "float16" in name else 1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
def test_a_decoder_gets_faster_and_no_larger(family, recompute):
    plan = planner.estimate(decoder_graph(family, 8, 16), "1xh100", micro_batch=4, recompute=recompute)
    fused, plain = simulate(plan), unfused(simulate, plan)
    assert fused.step_seconds < plain.step_seconds
    assert sum(fused.memory[0]) <= sum(plain.memory[0])


def test_a_gpt_2_layer_needs_no_padding_and_no_pass_for_most_biases():
    one, two = (
        kernels_of(unsharded_plan(decoder_graph("gpt2", config=(("n_layer", n),), dropout=False))) for n in (1, 2)
    )
    layer = two - one
    # Forward: the bias of QKV, two of bias and residual, and bias and GELU. Backward: GELU.
    assert (layer["elementwise"], layer["concatenate"], layer["slice_backward"], layer["Add"]) == (5, 1, 0, 2)


@pytest.mark.parametrize(
    ("cuts", "joined"),
    [
        ([(0, 2), (2, 3), (3, 7)], True),
        ([(3, 7), (0, 3)], True),
        ([(0, 2), (3, 7)], False),
        ([(0, 4), (3, 7)], False),
        ([(0, 3), (3, 6)], False),
        ([(0, 7, 2), (1, 7, 2)], False),
    ],
)
def test_only_slices_that_tile_are_concatenated(cuts, joined):
    def model(p, b):
        wide = b["x"] @ p["w"]
        return sum(np.sin(index + wide[:, slice(*cut)]).sum() for index, cut in enumerate(cuts))

    kernels = kernels_checked(model, normal(w=(3, 7)), normal(x=(5, 3)))
    assert (kernels["concatenate"], kernels["slice_backward"]) == ((1, 0) if joined else (0, len(cuts)))


def test_a_long_chain_is_cut_into_short_formulas():
    def model(p, b):
        x = b["x"]
        for _ in range(400):
            x = -x + p["w"]
        return {"y": x}

    graph = planner.trace(model, normal(w=(3,)), normal(x=(5, 3)), forward_only=True)
    assert_same_as_unfused(graph, normal(w=(3,)), normal(x=(5, 3)))
    assert kernels_of(unsharded_plan(graph))["elementwise"] == 100


@pytest.mark.parametrize(
    "model",
    [
        lambda x, w: (x * w).astype(bfloat16).astype(np.float32) * 3,
        lambda x, w: np.floor(x.astype(bfloat16) * w.astype(bfloat16) * bfloat16(64)),
        lambda x, w: (x * w * 100).astype(np.int8).astype(np.float32) / 2,
        lambda x, w: (x + w).astype(np.float64) - (x.astype(np.float64) + w),
        lambda x, w: np.exp((x * w).T.reshape(3, 2, 20) + 1).reshape(6, 20) * 2,
    ],
)
def test_casts_and_views_keep_their_meaning(model):
    params, batch = normal(1, w=(3,)), normal(x=(40, 3))
    graph = planner.trace(lambda p, b: {"y": model(b["x"], p["w"])}, params, batch, forward_only=True)
    assert_same_as_unfused(graph, params, batch, limit=0)


@pytest.mark.parametrize("lacks_adding_kernels", [False, True])
def test_products_and_look_ups_add_to_the_sums(lacks_adding_kernels):
    def model(p, b):
        x = p["table"][b["ids"]]
        return np.square((np.tanh(x @ p["a"]) * (x @ p["b"])) @ p["table"].T).mean()

    params, batch = normal(table=(7, 3), a=(3, 3), b=(3, 3)), {"ids": np.array([1, 1, 6, 0, 2, 1])}
    plan, backend = planner.estimate(planner.trace(model, params, batch), "1xh100", micro_batch=2), open_backend("cpu")
    kernels = kernels_of(plan)
    assert (kernels["RunningSum"], kernels["einsum+"], kernels["embedding_backward+"]) == (3, 4, 1)
    if lacks_adding_kernels:
        backend.kernels = {name: kernel for name, kernel in backend.kernels.items() if not name.endswith("_add")}
    found = planner.Trainer(plan, params, backends={0: backend}).outputs_and_gradients(batch)
    assert_close(found[1], unfused(run_unsharded, plan.graph, params, batch)[1], 1e-5)


def test_odd_logits_are_never_copied(cuda_backend, monkeypatch):
    def model(p, b):
        return planner.nn.cross_entropy(np.tanh(b["x"] @ p["in"]) @ p["out"].T, b["labels"])

    monkeypatch.setattr(cuda_einsum, "PADDING_PAYS_FROM", 8)
    params = {name: value / 4 for name, value in normal(**{"in": (16, 16), "out": (21, 16)}).items()}
    batch = normal(x=(2, 12, 16)) | {"labels": np.arange(24).reshape(2, 12) % 21}
    graph, copied = planner.trace(model, params, batch, dtype="bfloat16"), EMULATOR.launches.copy()
    found = planner.Trainer(unsharded_plan(graph), params, backends={0: cuda_backend}).outputs_and_gradients(batch)
    for pair in zip(found, run_unsharded(graph, params, batch), strict=True):
        assert_close(*pair, 0.01)
    launched = EMULATOR.launches - copied
    assert launched and not any(name.startswith("copy_lines") for name in launched)
