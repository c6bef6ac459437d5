"""The prices of the routed experts' steps, on the fullest rank, when one round at the stated imbalance serves all."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from mesh import GPU
from planner.cost.links import Numbers
from planner.cost.prices import matmul_seconds, streaming_seconds
from strategy.graph import widened
from strategy.ops.experts import FORWARD, INPUT_GRADIENTS, WEIGHT_GRADIENTS, capacity
from strategy.routes import MoveKind
from strategy.routine import Routine, Step

# The device waits while the host fetches the ids, sorts them and sends back the rows' indices.
ROUTING_SECONDS = 200e-6
ROUTING_SECONDS_PER_ROW = 20e-9


class Load(NamedTuple):
    """What one rank of an exchange group of `ranks` handles."""

    ranks: Numbers
    tokens: Numbers
    sent: Numbers  # rows: one for each choice of each of its tokens
    taken: Numbers  # rows for its experts
    experts: Numbers
    inner: Numbers
    width: Numbers


def load_of(routine: Routine, sizes: Sequence[Numbers], ranks: Numbers) -> Load:
    x, _, ids, weight = routine.input_dims[:4]
    tokens, sent, experts, inner, width = (
        prod((sizes[factor] for factor in factors), start=1.0) for factors in (sum(x[:-1], ()), sum(ids, ()), *weight)
    )
    share = experts / prod(routine.rule.sizes[factor] for factor in weight[0])
    return Load(ranks, tokens, sent, capacity(sent * ranks, share), experts, inner, width)


def _products(step: Step, load: Load) -> list[tuple[int, Numbers, Numbers, Numbers]]:
    """How many products of each m, n and k one expert runs."""
    rows, inner, width = load.taken / load.experts, load.inner, load.width
    if step.kernel == WEIGHT_GRADIENTS:
        return [(len(step.outputs), inner, width, rows)]
    widening = 2 if step.kernel == FORWARD else 1
    return [(widening, rows, inner, width), (3 - widening, rows, width, inner)]


def flops(step: Step, load: Load) -> Numbers:
    return sum(2 * count * load.experts * m * n * k for count, m, n, k in _products(step, load))


def seconds(gpu: GPU, step: Step, load: Load) -> Numbers:
    dtype = step.inputs[0].dtype
    total = load.experts * sum(
        count * matmul_seconds(gpu, dtype.name, 1, m, n, k) for count, m, n, k in _products(step, load)
    )
    if step.kernel == WEIGHT_GRADIENTS:
        return total

    def streaming(elements: Numbers) -> Numbers:
        return streaming_seconds(gpu, elements * dtype.itemsize)

    outer, inner = load.taken * load.width, load.taken * load.inner
    total = total + streaming(2 * load.sent * load.width) + streaming((load.sent + 2 * load.tokens) * load.width)
    total = total + 2 * streaming(2 * outer) * (np.minimum(load.ranks, load.experts) > 1)  # sorting by expert, and back
    if step.kernel == FORWARD:
        return total + streaming(3 * inner) + ROUTING_SECONDS + ROUTING_SECONDS_PER_ROW * load.taken
    return total + streaming(7 * inner) + streaming(inner) + streaming(3 * outer)


def traffic(step: Step, load: Load) -> list[tuple[MoveKind, Numbers]]:
    """Rows go out and come back. The gates go out with them, and their gradients come back."""
    if step.kernel == WEIGHT_GRADIENTS:
        return []
    size = load.taken * step.inputs[0].dtype.itemsize
    moves = [(MoveKind.ALL_TO_ALL, size * width) for width in (load.width, load.width, 1)]
    counts = (MoveKind.ALL_GATHER, load.ranks * load.ranks * load.experts * np.dtype(np.int64).itemsize)
    return [counts, *moves] if step.kernel == FORWARD else moves


# Temporaries of a step, in rows of the inner and of the outer width: always, and more where a later round can follow.
_TEMPORARIES = {FORWARD: ((1, 2), (0, 1)), INPUT_GRADIENTS: ((2, 2), (2, 2)), WEIGHT_GRADIENTS: ((0, 0), (7, 3))}


def workspace_bytes(step: Step, load: Load) -> Numbers:
    dtype = step.inputs[0].dtype
    always, later = (
        load.taken * (inner * load.inner + outer * load.width) * dtype.itemsize
        for inner, outer in _TEMPORARIES[step.kernel]
    )
    if step.kernel == WEIGHT_GRADIENTS:
        later = later + load.inner * load.width * widened(dtype).itemsize
    return always + later * (load.ranks > 1)
