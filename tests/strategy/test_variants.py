"""Precision, frozen weights and forward-only jobs."""

import numpy as np
import pytest

from mesh.errors import InputError
from planner import nn
from planner.frontend.tracing import trace
from strategy.sizing import resized
from strategy.variants import job_variant
from support.running import run_unsharded
from support.tracing import random_arrays

PARAMS = dict(zip(["table", "mlp.weight", "mlp.bias"], random_arrays((6, 8), (6, 8), (6,)), strict=True))
TOKENS = np.arange(12).reshape(3, 4) % 6


def model(p, tokens, rate=0.5):
    x = nn.embedding(p["table"], tokens) * np.cos(tokens[..., None].astype(np.float32))
    x = nn.dropout(nn.dropout(x.swapaxes(0, 1), rate).swapaxes(0, 1), rate).reshape(len(x), -1, 2, 4)
    x = nn.attention(x, x, x, dropout=rate).reshape(*tokens.shape, 8)
    with nn.scope("scaled"):
        x = x / x.max()
    losses = nn.cross_entropy(nn.linear(x, p["mlp.weight"], p["mlp.bias"]), tokens, reduction="none")
    return np.sqrt(losses).sum() / len(x)


def test_a_dtype_reaches_weights_and_activations_but_not_losses_or_tables():
    graph = job_variant(trace(model, PARAMS, TOKENS), dtype="bfloat16")
    dtypes = {tensor.name: tensor.dtype.name for tensor in graph.tensors}
    assert {dtypes[name] for name in (*PARAMS, "multiply", "attention", "scaled.divide", "mlp")} == {"bfloat16"}
    assert {dtypes[name] for name in ("cos", "scaled.max", "cross_entropy", "sqrt", "sum", "divide")} == {"float32"}
    assert dtypes["array"] == "int64"


def test_a_job_in_bfloat16_stays_near_the_exact_one():
    graph = trace(lambda p, tokens: model(p, tokens, 0), PARAMS, TOKENS, dtype="bfloat16")
    outputs, _ = run_unsharded(graph, PARAMS, TOKENS)
    assert outputs["loss"] == pytest.approx(model(PARAMS, TOKENS, 0), rel=0.02)


@pytest.mark.parametrize("tokens", [TOKENS, TOKENS[:2, :3]])
def test_forward_only_has_no_dropout_at_any_size(tokens):
    graph = resized(job_variant(trace(model, PARAMS, TOKENS), forward_only=True), {"array": tokens.shape})
    outputs, gradients = run_unsharded(graph, PARAMS, tokens)
    assert outputs["loss"] == pytest.approx(model(PARAMS, tokens, 0))
    assert not gradients
    assert len(graph.tensors) == len(graph.nodes) + len(graph.constants) + len(PARAMS) + 1


@pytest.mark.parametrize(
    ("globs", "names"), [("mlp.*", {"mlp.weight", "mlp.bias"}), (["t*", "*s"], {"table", "mlp.bias"})]
)
def test_globs_choose_what_trains(globs, names):
    _, gradients = run_unsharded(trace(model, PARAMS, TOKENS, trainable=globs), PARAMS, TOKENS)
    assert set(gradients) == names


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"trainable": "mlp.wieght"}, "Did you mean 'mlp.weight'"),
        ({"trainable": "mlp"}, r"Did you mean '\*mlp\*'"),
        ({"trainable": []}, "is empty"),
        ({"trainable": "*", "forward_only": True}, "trains nothing"),
        ({"dtype": "bfloat"}, "Did you mean 'bfloat16'"),
        ({"dtype": np.int32}, "cannot have the dtype 'int32'"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        job_variant(trace(model, PARAMS, TOKENS), **settings)
