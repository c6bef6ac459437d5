"""Convolution, pooling, batch and group norm and biased attention against PyTorch, in value and gradients."""

import random

import numpy as np
import pytest

from cuda_kernels import convolution
from cuda_kernels.dtypes import BFLOAT16
from mesh.errors import InputError
from planner import nn
from planner.cost.kernels import CONV_TILE_ELEMENTS, graph_flops
from planner.frontend.tracing import Spec, trace
from strategy.unsharded import unsharded_plan
from strategy.validation.graph import check_graph
from support.running import not_emulated, run_unsharded, trainer_on
from support.zoo import normal

torch = pytest.importorskip("torch")
F = torch.nn.functional


def assert_matches(open_backends, ours, theirs, arrays, dtype="float32"):
    """The value, and each array's gradient of the value's product with a random array."""
    arrays = {name: array.astype(dtype) for name, array in arrays.items()}
    leaves = {name: torch.tensor(array.astype(np.float64), requires_grad=True) for name, array in arrays.items()}
    expected = theirs(*leaves.values())
    batch = {"grad": normal(1, grad=expected.shape)["grad"].astype(dtype)}
    expected.backward(torch.tensor(batch["grad"].astype(np.float64)))

    def model(p, b):
        y = ours(*p.values())
        return {"loss": (y.reshape(-1) * b["grad"].reshape(-1)).sum(), "y": y}

    graph = trace(model, arrays, batch, batch_axes=None)
    check_graph(graph)
    outputs, gradients = trainer_on(open_backends, unsharded_plan(graph), arrays).outputs_and_gradients(batch)
    pairs = [(outputs["y"], expected), (ours(*arrays.values()), expected)]
    tolerance = {"float64": 1e-11, "float32": 2e-5, "bfloat16": 2e-2}[np.dtype(dtype).name]
    for found, wanted in pairs + [(gradients[name], leaf.grad) for name, leaf in leaves.items()]:
        wanted = wanted.detach().numpy()
        assert found.shape == wanted.shape
        bound = tolerance * max(1, np.abs(wanted).max())
        np.testing.assert_allclose(found.astype(np.float64), wanted, rtol=0, atol=bound, equal_nan=False)


def layer(name, **options):
    """Ours and PyTorch's."""
    return (
        lambda *arrays: getattr(nn, name)(*arrays, **options),
        lambda x, *more: getattr(F, f"{name}{x.ndim - 2}d")(x, *more, **options),
    )


def batch_norm(training):
    mean, var = np.linspace(-1, 1, 6, dtype=np.float32), np.linspace(1, 2, 6, dtype=np.float32)
    return (
        lambda x, *affine: nn.batch_norm(x, *(affine or (None, None)), mean, var, training=training)[0],
        lambda x, *affine: F.batch_norm(
            x, *(torch.tensor(one).double() for one in (mean, var)), *affine, training=training
        ),
    )


def group_norm(groups):
    return (lambda x, *more: nn.group_norm(x, groups, *more), lambda x, *more: F.group_norm(x, groups, *more))


def attention(softcap=None, causal=False):
    def theirs(q, k, v, bias=0):
        k, v = (one.repeat_interleave(q.shape[2] // one.shape[2], 2) for one in (k, v))
        scores = torch.einsum("bshd,bthd->bhst", q, k) * q.shape[-1] ** -0.5
        scores = (softcap * torch.tanh(scores / softcap) if softcap else scores) + bias
        if causal:
            scores = scores.masked_fill(torch.ones(scores.shape[2:], dtype=bool).triu(1), -np.inf)
        return torch.einsum("bhst,bthe->bshe", scores.softmax(-1), v)

    return lambda q, k, v, bias=None: nn.attention(q, k, v, bias=bias, softcap=softcap, causal=causal), theirs


IMAGE, QKV = (2, 6, 7, 5), {"q": (2, 5, 4, 3), "k": (2, 7, 2, 3), "v": (2, 7, 2, 3)}
LAYERS = {
    "conv": (layer("conv", stride=2, padding=1, groups=2), {"x": IMAGE, "w": (4, 3, 3, 3), "b": 4}),
    "depthwise": (layer("conv", padding="valid", groups=6), {"x": IMAGE, "w": (6, 1, 3, 3)}),
    "same, even window": (layer("conv", padding="same", dilation=(1, 2)), {"x": IMAGE, "w": (3, 6, 4, 2)}),
    "conv 1-D": (layer("conv", stride=2, padding=1), {"x": (1, 3, 9), "w": (1, 3, 3), "b": 1}),
    "transposed": (
        layer("conv_transpose", stride=2, output_padding=1, groups=3),
        {"x": IMAGE, "w": (6, 2, 3, 2), "b": 6},
    ),
    "transposed 1-D": (layer("conv_transpose", dilation=3, output_padding=2), {"x": (2, 3, 4), "w": (3, 2, 2)}),
    "max_pool": (layer("max_pool", kernel_size=3, stride=2, padding=1), {"x": IMAGE}),
    "max_pool 1-D": (layer("max_pool", kernel_size=2, ceil_mode=True), {"x": (2, 3, 7)}),
    "avg_pool": (layer("avg_pool", kernel_size=2, divisor_override=3), {"x": IMAGE}),
    "avg_pool 1-D": (layer("avg_pool", kernel_size=4, stride=3, padding=1, ceil_mode=True), {"x": (2, 3, 9)}),
    "batch_norm": (batch_norm(True), {"x": IMAGE, "w": 6, "b": 6}),
    "batch_norm of rows": (batch_norm(True), {"x": (5, 6)}),
    "batch_norm in evaluation": (batch_norm(False), {"x": IMAGE, "w": 6, "b": 6}),
    "group_norm": (group_norm(3), {"x": IMAGE, "w": 6, "b": 6}),
    "one group": (group_norm(1), {"x": (1, 6, 4), "w": 6}),
    "instance norm": (group_norm(6), {"x": IMAGE}),
    "attention": (attention(0.7), QKV | {"bias": (4, 5, 7)}),
    "bias for each sample": (attention(causal=True), QKV | {"bias": (2, 1, 1, 7)}),
}
ON_CUDA = ["conv", "transposed", "max_pool", "avg_pool", "batch_norm", "group_norm", "attention"]


@pytest.mark.parametrize("name", ON_CUDA)
def test_each_op_on_each_backend(open_backends, name):
    functions, shapes = LAYERS[name]
    assert_matches(open_backends, *functions, normal(**shapes))


@not_emulated
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("dtype", ["float64", BFLOAT16], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_options_and_types(open_backends, name, dtype):
    functions, shapes = LAYERS[name]
    assert_matches(open_backends, *functions, normal(**shapes), dtype)


@not_emulated
@pytest.mark.parametrize("name", ["conv", "conv_transpose", "max_pool", "avg_pool"])
def test_random_windows_in_small_tiles(open_backends, name, monkeypatch):
    rng = random.Random(name)
    for _ in range(12):
        monkeypatch.setattr(convolution, "TILE_ELEMENTS", rng.choice([1, 300, 3000]))
        window, stride, dilation = ((rng.randint(1, most), rng.randint(1, most)) for most in (4, 4, 2))
        shapes = {"x": (2, 4, rng.randint(8, 11), rng.randint(8, 11))}
        if "conv" in name:
            options = {"padding": (rng.randint(0, 3), rng.randint(0, 3)), "groups": 2}
            shapes["w"] = (4, 2, *window)
        else:
            options = {"padding": [rng.randint(0, one // 2) for one in window], "kernel_size": window}
            options["ceil_mode"] = rng.random() < 0.5
        options |= {"count_include_pad": rng.random() < 0.5} if name == "avg_pool" else {"dilation": dilation}
        if name == "conv_transpose":
            options["output_padding"] = [rng.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
        assert_matches(open_backends, *layer(name, stride=stride, **options), normal(**shapes))


@not_emulated
def test_ties_in_a_window_give_the_gradient_to_the_first(open_backends):
    assert_matches(open_backends, *LAYERS["max_pool"][0], {"x": np.maximum(normal(x=IMAGE)["x"], 1)})


@pytest.mark.parametrize("name", ["batch_norm", "group_norm"])
def test_a_large_mean_does_not_cancel_the_variance(name):
    (ours, theirs), x = LAYERS[name][0], normal(x=IMAGE)["x"] + 3000
    np.testing.assert_allclose(ours(x), theirs(torch.tensor(x).double()), atol=3e-4)


def test_a_boolean_bias_is_a_mask():
    q, k, v = normal(**QKV).values()
    np.testing.assert_allclose(nn.attention(q, k, v, bias=np.tri(5, 7, dtype=bool)), nn.attention(q, k, v, causal=True))


def test_a_convolution_counts_the_flops_that_pytorch_does():
    def model(p, b):
        return nn.conv_transpose(nn.conv(b, p["down"], stride=2), p["up"], stride=2).sum()

    params, x = normal(down=(4, 6, 3, 3), up=(4, 5, 2, 2)), normal(x=IMAGE)["x"]
    down, up = (torch.tensor(one, requires_grad=True) for one in params.values())
    with pytest.importorskip("torch.utils.flop_counter").FlopCounterMode(display=False) as counter:
        F.conv_transpose2d(F.conv2d(torch.tensor(x), down, stride=2), up, stride=2).sum().backward()
    assert graph_flops(trace(model, params, x)) == counter.get_total_flops()
    assert CONV_TILE_ELEMENTS == convolution.TILE_ELEMENTS


def test_channels_are_no_sequence_but_positions_can_be():
    weight, x = Spec((4, 6, 3), "float32"), Spec((2, 6, 6), "float32")
    assert trace(lambda p, b: nn.conv(2 * b - 1, p).sum(), weight, x).sequence_length == 1
    assert trace(lambda p, b: nn.conv(b.swapaxes(1, 2), p).sum(), weight, x).sequence_length == 6


def test_a_bfloat16_job_keeps_its_statistics_wide_and_its_activations_narrow():
    def model(p, b):
        y, mean, _ = nn.batch_norm(b * p["w"], None, None, p["mean"], None, momentum=1e-3)
        return {"loss": np.tanh(y).sum(), "y": y, "update:mean": mean}

    params, x = {"w": np.float32(1), "mean": np.ones(6, np.float32)}, normal(x=IMAGE)["x"]
    graph = trace(model, params, x, dtype="bfloat16")
    assert graph.tensors[graph.outputs["y"].tensor].dtype == BFLOAT16
    found = run_unsharded(graph, params, x)[0]["update:mean"]
    np.testing.assert_allclose(found, 0.999 + 1e-3 * x.mean((0, 2, 3)), atol=2e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: nn.conv(x, w, groups=2), "in / groups"),
        (lambda x, w: nn.conv(x[None], w[None]), r"h\(, w\)"),
        (lambda x, w: nn.conv(x, w, w[0, :, 0, 0]), r"bias of shape \[4\]"),
        (lambda x, w: nn.conv(x, w, stride=0), "stride"),
        (lambda x, w: nn.conv(x, w, padding="full"), "padding"),
        (lambda x, w: nn.conv(x, w, padding=(1, 1, 1)), "each of its 2 axes"),
        (lambda x, w: nn.conv(x, w, padding=2**20), "Use a smaller input"),
        (lambda x, w: nn.conv(x, w, stride=2, padding="same"), "stride of 1"),
        (lambda x, w: nn.conv(x, w, dilation=3), "larger input"),
        (lambda x, w: nn.conv_transpose(x, w.swapaxes(0, 1), output_padding=1), "below its stride"),
        (lambda x, w: nn.max_pool(x, 2, padding=2), "at most half"),
        (lambda x, w: nn.group_norm(x, 4), "4 groups divide"),
        (lambda x, w: nn.batch_norm(x[:1, :, 0, 0], None, None, None, None), "more than one value"),
        (lambda x, w: nn.batch_norm(x, None, None, None, None, training=False), "needs running_mean"),
        (lambda x, w: nn.attention(x, x, x, bias=w), r"broadcasts to \[2, 7, 6, 6\]"),
        (lambda x, w: nn.attention(x, x, x, softcap=0), "softcap"),
    ],
)
def test_misuse_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        trace(lambda p, b: call(b, p), Spec((4, 6, 3, 3), "float32"), Spec(IMAGE, "float32"))
