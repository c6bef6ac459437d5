"""The fused layers match PyTorch, both traced and eager."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from mesh.errors import InputError
from planner import nn
from planner.frontend.tracing import Spec, trace
from support.running import run_unsharded
from support.tracing import random_arrays, weighted_sum

LABELS = np.array([[0, 4, -100], [2, -100, 1]])
PADDING = np.array([[1, 1, 1, 1, 1], [1, 0, 1, 1, 0]])
COS, SIN = random_arrays((2, 5, 2), (2, 5, 2), seed=3)
ROWS = (2, 3, 5)
QKV = [(2, 5, 6, 4), (2, 5, 2, 4), (2, 5, 2, 3)]


def torch_attention(q, k, v, mask=None, **settings):
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    mask = None if mask is None else torch.tensor(mask)
    return functional.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True, **settings).transpose(1, 2)


def torch_rotary(x, cos, sin):
    (first, second), cos, sin = x.chunk(2, -1), torch.tensor(cos[..., None, :]), torch.tensor(sin[..., None, :])
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def torch_cross_entropy(logits, labels=LABELS, **settings):
    return functional.cross_entropy(logits.transpose(1, 2), torch.tensor(labels), **settings)


CASES = {
    "linear": (nn.linear, functional.linear, [ROWS, (4, 5), (4,)]),
    "linear of a vector": (nn.linear, functional.linear, [(5,), (4, 5)]),
    "embedding": (lambda t: nn.embedding(t, PADDING), lambda t: t[PADDING], [(3, 4)]),
    "softmax": (nn.softmax, lambda x: x.softmax(-1), [ROWS]),
    "softmax over the first axis": (lambda x: nn.softmax(x, 0), lambda x: x.softmax(0), [ROWS]),
    "log_softmax": (lambda x: nn.log_softmax(900 * x, 1), lambda x: (900 * x).log_softmax(1), [ROWS]),
    "logsumexp": (lambda x: nn.logsumexp(900 * x), lambda x: (900 * x).logsumexp(-1), [ROWS]),
    "layer_norm": (nn.layer_norm, lambda x, w, b: functional.layer_norm(x, (5,), w, b), [ROWS, (5,), (5,)]),
    "layer_norm without a bias": (nn.layer_norm, lambda x, w: functional.layer_norm(x, (5,), w), [ROWS, (5,)]),
    "rms_norm": (nn.rms_norm, lambda x, w: functional.rms_norm(x, (5,), w, 1e-6), [ROWS, (5,)]),
    "rotary": (lambda x: nn.rotary(x, COS[0], SIN[0]), lambda x: torch_rotary(x, COS[0], SIN[0]), QKV[:1]),
    "rotary by row": (lambda x: nn.rotary(x, COS, SIN), lambda x: torch_rotary(x, COS, SIN), QKV[:1]),
    "attention": (nn.attention, torch_attention, [(2, 3, 6, 4), *QKV[1:]]),
    "causal attention": (
        lambda *qkv: nn.attention(*qkv, causal=True, scale=0.7),
        lambda *qkv: torch_attention(*qkv, is_causal=True, scale=0.7),
        QKV,
    ),
    "attention in a window, with padding": (
        lambda *qkv: nn.attention(*qkv, causal=True, window=2, key_mask=PADDING),
        lambda *qkv: torch_attention(*qkv, np.tri(5) * np.tri(5, k=1).T * PADDING[:, None, None] > 0),
        QKV,
    ),
    "cross_entropy": (lambda x: nn.cross_entropy(x, LABELS), torch_cross_entropy, [ROWS]),
    "cross_entropy of each row": (
        lambda x: nn.cross_entropy(x, LABELS, reduction="none"),
        lambda x: torch_cross_entropy(x, reduction="none"),
        [ROWS],
    ),
    "cross_entropy that ignores a class": (
        lambda x: nn.cross_entropy(x, LABELS % 5, ignore_index=0, reduction="sum"),
        lambda x: torch_cross_entropy(x, LABELS % 5, ignore_index=0, reduction="sum"),
        [ROWS],
    ),
    "relu": (nn.relu, torch.relu, [ROWS]),
    "gelu": (nn.gelu, functional.gelu, [ROWS]),
    "gelu by tanh": (lambda x: nn.gelu(x, True), lambda x: functional.gelu(x, approximate="tanh"), [ROWS]),
    "silu": (nn.silu, functional.silu, [ROWS]),
    "swiglu": (nn.swiglu, lambda gate, up: functional.silu(gate) * up, [ROWS, (3, 1)]),
    "sigmoid": (nn.sigmoid, torch.sigmoid, [ROWS]),
    "erf": (nn.erf, torch.erf, [ROWS]),
    "stop_gradient": (lambda x: x * nn.stop_gradient(x), lambda x: x * x.detach(), [ROWS]),
    "constant": (lambda x: x * np.cos(nn.constant(COS)), lambda x: x * torch.tensor(COS).cos(), [COS.shape]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_layer_matches_pytorch(name):
    ours, theirs, shapes = CASES[name]
    params = random_arrays(*shapes)
    tensors = [torch.tensor(param, requires_grad=True) for param in params]
    expected = theirs(*tensors)
    (weights,) = random_arrays(tuple(expected.shape), seed=1)
    expected.backward(torch.tensor(weights))

    outputs, gradients = run_unsharded(trace(weighted_sum(ours, weights), params, ()), params, ())
    for found in (ours(*params), outputs["output.1"]):
        np.testing.assert_allclose(found, expected.detach().numpy(), rtol=1e-9, atol=1e-12, strict=True)
    for index, tensor in enumerate(tensors):
        np.testing.assert_allclose(gradients[str(index)], tensor.grad.numpy(), rtol=1e-8, atol=1e-10)


def test_dropout_scales_what_it_keeps_and_its_gradient_uses_the_same_mask():
    x = np.ones((40, 50))
    graph = trace(weighted_sum(lambda x: nn.dropout(x, 0.25), 1.0), [x], ())
    outputs, gradients = run_unsharded(graph, [x], ())
    for dropped in (outputs["output.1"], nn.dropout(x, 0.25)):
        np.testing.assert_allclose(np.unique(dropped), [0, 4 / 3])
        assert np.mean(dropped == 0) == pytest.approx(0.25, abs=0.07)
    np.testing.assert_array_equal(gradients["0"], outputs["output.1"])


def test_two_dropouts_of_one_input_draw_different_masks():
    x = np.ones((8, 8))
    outputs, _ = run_unsharded(trace(lambda _, x: [nn.dropout(x, 0.5), nn.dropout(x, 0.5)], {}, x), {}, x)
    assert not np.array_equal(outputs["output.0"], outputs["output.1"])


def test_eager_attention_drops_weights():
    q, k, v = random_arrays(*QKV)
    assert not np.allclose(nn.attention(q, k, v, dropout=0.5), nn.attention(q, k, v))


def test_the_loss_is_zero_when_every_label_is_ignored():
    (logits,), labels = random_arrays(ROWS), np.full((2, 3), -100)
    graph = trace(nn.cross_entropy, logits, labels)
    outputs, gradients = run_unsharded(graph, logits, labels)
    assert outputs["loss"] == nn.cross_entropy(logits, labels) == 0
    assert not gradients["array"].any()


def test_the_loss_is_wide_and_runs_in_micro_batches():
    graph = trace(lambda w, b: nn.cross_entropy(w[b], b, ignore_index=3), Spec((5, 5), "bfloat16"), Spec((4, 3), int))
    (node,) = (node for node in graph.nodes if node.op == "cross_entropy")
    assert (graph.tensors[node.output].dtype, node.attributes) == (np.float32, (("ignore_index", 3),))
    assert graph.analysis.batching.obstacle is None


def test_logsumexp_of_a_fully_masked_row_is_minus_infinity():
    with np.errstate(divide="ignore"):
        assert nn.logsumexp(np.array([[-np.inf, -np.inf], [0, -np.inf]])).tolist() == [-np.inf, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.linear(x, x[0, 0].T), r"weight\[out, in\]"),
        (lambda x: nn.embedding(x[0, 0], x), "integer ids"),
        (lambda x: nn.rms_norm(x, x[0, 0]), r"parameters of shape \[n\]"),
        (lambda x: nn.rotary(x, x[:, :, 0], x[:, :, 0]), "d / 2"),
        (lambda x: nn.rotary(x, x[:, :, 0, :2], x[:, :, 0, :2]), "nn.stop_gradient"),
        (lambda x: nn.attention(x, x[:, :, :4], x[:, :, :4]), "kv dividing heads"),
        (lambda x: nn.attention(x, x, x, window=2), "causal=True"),
        (lambda x: nn.attention(x, x, x, key_mask=PADDING.T), "key_mask"),
        (lambda x: nn.attention(x, x, x, key_mask=PADDING * 1.0), "booleans or integers"),
        (lambda x: nn.dropout(x, 1), "below 1"),
        (lambda x: nn.cross_entropy(x, LABELS), "labels"),
        (lambda x: nn.cross_entropy(x[:, 0, :3], LABELS, reduction="avg"), "'mean', 'sum' or 'none'"),
        (lambda x: nn.gelu(x, "none"), "True or False"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(InputError, match=f"test_nn.py:.*{message}"):
        trace(lambda x, _: call(x), Spec(QKV[0]), {})


def test_eager_indices_are_checked():
    with pytest.raises(InputError, match="id -100 is out of range"):
        nn.embedding(np.ones((5, 2)), LABELS)
    with pytest.raises(InputError, match="label 4 is out of range"):
        nn.cross_entropy(np.ones((2, 3, 4)), LABELS)
