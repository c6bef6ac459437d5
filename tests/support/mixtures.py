"""One layer of routed experts with given ids, its results by dense NumPy, and plans that split it by hand."""

from dataclasses import replace

import numpy as np

from planner import nn
from planner.frontend.tracing import trace
from strategy.rule import UNUSED
from strategy.storage import Storage
from support.random_plans import plan_by_size
from support.zoo import Specimen, normal

WEIGHTS = ("gate", "up", "down")


def dense_experts(x, gates, ids, gate, up, down):
    """Every expert on every token. It traces too, with no op of the routed kind."""
    hidden = nn.swiglu(np.einsum("bsh,efh->bsef", x, gate), np.einsum("bsh,efh->bsef", x, up))
    shares = np.where(ids[..., None] == np.arange(gate.shape[0]), gates[..., None], 0).sum(2)
    return np.einsum("bsef,ehf->bsh", hidden * shares[..., None], down)


def mixture(ids, experts, *, width=3, inner=5, layer=nn.experts, **job):
    """`ids` is [batch, seq, k]. The tokens and the gates are scaled by parameters, which show their gradients."""

    def model(p, b):
        y = layer(b["x"] * p["x"], b["gates"] * p["gates"], b["ids"], *(p[name] for name in WEIGHTS))
        return {"loss": (y * b["x"]).sum(), "y": y}

    wide, narrow, k = (experts, inner, width), (experts, width, inner), ids.shape[-1]
    params = {name: one * one.shape[-1] ** -0.5 for name, one in normal(gate=wide, up=wide, down=narrow).items()}
    params |= normal(2, x=(ids.shape[1], width), gates=(ids.shape[1], k))
    batch = normal(1, x=(*ids.shape[:2], width), gates=ids.shape) | {"ids": ids}
    return Specimen(trace(model, params, batch, **job), params, batch)


def random_ids(batch, seq, k, among):
    return np.random.default_rng(0).choice(among, (batch, seq, k))


def experts_node(graph):
    return next(index for index, node in enumerate(graph.nodes) if node.op == "experts")


def split_plan(graph, *axes, **settings):
    """Each mesh axis is (parts, letters): it splits the op's `b`, `s` or `f`, or with "be" and "se" its experts too.

    The weights rest as the op reads them, and all other ops are left whole.
    """
    plan = plan_by_size(graph, *((0, parts) for parts, _ in axes), **settings)
    index = experts_node(graph)
    routine = graph.analysis.routines[index]
    rule, dims = routine.rule, (*routine.input_dims[0][:2], *routine.input_dims[3][:2])
    factors = {letter: dim[0] for letter, dim in zip("bsef", dims, strict=True) if dim}
    entries = {rule.split_by(entry): entry for entry in rule.entries}
    choice = tuple(entries[tuple(factors[letter] for letter in letters)] for _, letters in axes)
    (stage,) = plan.stages
    weights = dict(stage.weights)
    for operand, own in zip(graph.nodes[index].inputs[3:], rule.inputs[3:], strict=True):
        resting = (next((own.index(one) for one in rule.split_by(entry) if one in own), UNUSED) for entry in choice)
        weights[operand.tensor] = Storage(tuple(resting))
    return replace(plan, choices={**plan.choices, index: choice}, stages=(replace(stage, weights=weights),))
