"""Small models that between them hold every op. The random-plan tests run each under many plans.

To add one, write a function that returns a `Specimen` and decorate it with `@specimen`. Keep its sizes odd and small:
shards are then uneven or empty, and the CUDA kernels need few variants.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from planner import nn
from planner.frontend.arrays import record
from planner.frontend.huggingface.config import read_config
from planner.frontend.huggingface.files import NoFiles
from planner.frontend.huggingface.model import Model
from planner.frontend.tracing import trace
from strategy.graph import Graph
from support.decoders import small_config

ZOO = {}


class Specimen(NamedTuple):
    graph: Graph
    params: dict
    batch: dict


def specimen(make):
    ZOO[make.__name__] = cache(make)
    return ZOO[make.__name__]


def normal(seed=0, /, **shapes):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def traced(model, params, batch, **job):
    return Specimen(trace(model, params, batch, **job), params, batch)


def decoder(family, *, batch=3, seq=5, job=(), **changes):
    """A built-in decoder of one layer, with weights large enough to matter and some labels ignored."""
    layers = {"n_layer" if family == "gpt2" else "num_hidden_layers": 1}
    model = Model(family, read_config(small_config(family, **layers | changes)), NoFiles())
    graph = model.graph(batch=batch, seq=seq, **{"dtype": "float32", **dict(job)})
    shapes = {name: graph.tensors[index].shape for name, index in graph.parameters.items()}
    params = {name: value * value.shape[-1] ** -0.5 + (value.ndim == 1) for name, value in normal(**shapes).items()}
    rows = model.batches(graph)(0)
    if "labels" in rows:
        rows["labels"][0, 1:3] = -100
    if "attention_mask" in rows:
        rows["attention_mask"][0, -1:] = rows["attention_mask"][-1, :2] = 0
    return Specimen(graph, params, rows)


@specimen
def mlp():
    """With a weight that is read three times, a scalar one, an unused one and a penalty."""

    def model(p, b):
        hidden = nn.dropout(np.tanh(b["x"] @ p["up"] + p["bias"]), 0.3)
        out = hidden @ p["down"] + hidden @ p["up"].T
        loss = ((out - b["y"]) ** 2).mean() * p["scale"] + out.max(1).sum() + 0.1 * (p["up"] ** 2).sum()
        return {"loss": loss, "out": out}

    return traced(model, normal(up=(3, 5), bias=5, down=(5, 3), scale=(), unused=3), normal(1, x=(7, 3), y=(7, 3)))


@specimen
def smooth_functions():
    def model(p, b):
        h = nn.sigmoid((b["x"] * p["w"]).astype(np.float64)).astype(np.float32)
        h = np.log1p(np.sqrt(h)) - np.log(np.expm1(h) + np.exp(-h))
        h = nn.erf(np.sin(h) / (2 + np.cos(h)))
        return nn.swiglu(nn.gelu(h), nn.silu(nn.gelu(p["w"] + h, approximate=True))).sum()

    return traced(model, normal(w=(1, 3)), normal(1, x=(5, 3)))


@specimen
def piecewise_functions():
    """They read values that no plan rounds differently, so no element changes sides."""

    def model(p, b):
        u, v = b["x"] * p["u"], b["x"] * p["v"]
        sign, floor = np.sign(u), np.floor(v)
        chosen = ((u < v) & ~(sign == floor)) | ((u <= -v) & (floor != sign))
        first = np.maximum(u, v) * nn.stop_gradient(u) + np.minimum(u, v) % abs(u)
        second = abs(v) ** nn.relu(u) + u // v
        return np.where(chosen, first, second).sum()

    return traced(model, normal(u=(1, 3), v=(1, 3)), normal(1, x=(5, 3)))


@specimen
def rearrangements():
    def model(p, b):
        h = np.einsum("bij,bjk->bik", b["x"] * p["w"], np.swapaxes(b["x"] + p["w"], 1, 2)[:, :, ::-1])
        h = np.concatenate([nn.softmax(h), (b["x"] * p["w"])[:, :, 1::2]], axis=2)
        regrouped = h.reshape(len(h), 5, 3) + np.broadcast_to(p["v"], (len(h), 5, 3)).copy()
        return {"loss": (regrouped.min(1) ** 2).sum() + regrouped.sum(1).max(1).mean(), "last": h[..., [-2], :]}

    return traced(model, normal(w=(3, 5), v=3), normal(1, x=(5, 3, 5)))


@specimen
def routed_experts():
    """A router that favours one expert, so that most plans take several rounds, and never picks another."""

    def model(p, b):
        x = b["x"] * p["w"]
        scores = x @ p["router"] + np.array([2, 0, -99, 0, 0], np.float32)
        y = nn.experts(x, nn.softmax(nn.top_values(scores, 2)), nn.top_k(scores, 2), p["gate"], p["up"], p["down"])
        return np.tanh(0.1 * y.cumsum(1)).sum()

    params = normal(w=3, router=(3, 5), gate=(5, 3, 3), up=(5, 3, 3), down=(5, 3, 3))
    return traced(model, params, normal(1, x=(5, 3, 3)))


@specimen
def contrastive():
    """Its loss couples the rows of a batch."""

    def model(p, b):
        left, right = nn.layer_norm(b["x"] @ p["w"], p["gain"]), b["y"] @ p["w"]
        return nn.cross_entropy(left @ right.T, np.arange(len(left)))

    return traced(model, normal(w=(3, 5), gain=5), normal(1, x=(5, 3), y=(5, 3)))


@specimen
def operators_without_a_rule():
    """One that PyTorch runs on shards of rows, and one whose shards add up."""

    def aten(name, arguments, subscripts, shape, *operands):
        settings = {"operator": f"aten.{name}.default", "arguments": arguments, "result": 0, "subscripts": subscripts}
        return record("opaque", operands, shape, operands[0].dtype, **settings)

    def model(p, b):
        h = aten("logcumsumexp", '[[{"tensor": 0}, 1], {}]', "bN->bN", b["x"].shape, b["x"] * p["w"])
        return np.tanh(aten("mv", '[[{"tensor": 0}, {"tensor": 1}], {}]', "bn,n->b", h.shape[:1], h, p["w"])).sum()

    return traced(model, normal(w=3), normal(1, x=(5, 3)))


@specimen
def convolutions():
    def model(p, b):
        h = nn.conv(b["x"] * p["gain"], p["down"], stride=(2, 1), padding=1, dilation=(1, 2), groups=3)
        h = nn.group_norm(h, 3, p["scale"], p["shift"])
        h = nn.conv_transpose(h, p["up"], stride=2, output_padding=(1, 0), groups=3)
        return np.tanh(0.2 * nn.avg_pool(nn.max_pool(h, 3, 2, 1), 2, ceil_mode=True)).sum()

    params = normal(gain=5, down=(9, 2, 3, 3), scale=9, shift=9, up=(9, 2, 2, 2))
    return traced(model, params, normal(1, x=(3, 6, 5, 5)))


@specimen
def running_statistics():
    """Its buffers are read at both ends of the graph, so that several stages hold them."""

    def model(p, b):
        h, *_ = nn.batch_norm(b["x"] * p["w"], p["gain"], None, p["mean"], p["var"], training=False)
        h, mean, var = nn.batch_norm(np.tanh(h), p["gain"], p["bias"], p["mean"], p["var"], momentum=0.5)
        return {"loss": np.tanh(h * p["w"] + p["mean"][:, None]).sum(), "update:mean": mean, "update:var": var}

    params = normal(w=3, gain=5, bias=5, mean=5) | {"var": np.full(5, 2, np.float32)}
    return traced(model, params, normal(1, x=(3, 5, 3)))


@specimen
def biased_attention():
    """A trained bias for each head, as in T5, under a soft cap."""

    def model(p, b):
        q, k = b["q"] * p["w"], b["k"] * p["w"]
        out = nn.attention(q, k, k, bias=p["bias"], softcap=2.0, key_mask=b["k"][..., 0, 0] > -1, dropout=0.2)
        return np.tanh(out).sum()

    return traced(model, normal(w=3, bias=(6, 5, 5)), normal(1, q=(3, 5, 6, 3), k=(3, 5, 3, 3)))


_GPT2 = {"n_embd": 9, "n_inner": 7, "vocab_size": 11, "embd_pdrop": 0.1, "attn_pdrop": 0.2, "resid_pdrop": 0.1}
_LLAMA = {"hidden_size": 9, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 6, "intermediate_size": 7}
_LLAMA |= {"vocab_size": 11, "attention_dropout": 0.2}


@specimen
def gpt2():
    return decoder("gpt2", **_GPT2)


@specimen
def mistral():
    """Grouped heads, a window, and padding on both sides."""
    return decoder("mistral", job={"padded": True}, sliding_window=3, **_LLAMA)


@specimen
def mistral_in_bfloat16():
    return decoder("mistral", job={"dtype": "bfloat16"}, **_LLAMA)


@specimen
def gpt2_with_adapters():
    return decoder("gpt2", job={"lora_rank": 3}, **_GPT2)


@specimen
def gpt2_forward_only():
    return decoder("gpt2", job={"forward_only": True}, **_GPT2)
