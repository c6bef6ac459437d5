"""The price of each kind of instruction. The search passes arrays of sizes, and the simulator numbers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import prod

import numpy as np

from mesh import GPU
from planner.cost import experts
from planner.cost.links import Numbers
from planner.cost.prices import attention_seconds, matmul_seconds, streaming_seconds
from strategy.graph import DType, Graph, widened
from strategy.ops.experts import ROUTED_STEPS
from strategy.routes import MoveKind
from strategy.routine import EXCHANGE, Routine, Slot, Step, Value
from strategy.storage import OPTIMIZER_MOMENTS

OVERLAP_SLOWDOWN = 0.1  # the share of the device that a background collective takes from compute while it runs
_ATTENTION_BACKWARD_WORK = 2.5  # it makes the scores again, so it does five products to the forward pass's two


def _count(factors: Iterable[int], sizes: Sequence[Numbers]) -> Numbers:
    return prod((sizes[factor] for factor in factors), start=1.0)


def value_bytes(value: Value, sizes: Sequence[Numbers]) -> Numbers:
    return _count(sum(value.dims, ()), sizes) * value.dtype.itemsize


def _product_shape(step: Step, sizes: Sequence[Numbers]) -> list[Numbers]:
    """Batch, m, n and k."""
    left, right, result = (set(sum(value.dims, ())) for value in (*step.inputs, *step.outputs))
    return [_count(group, sizes) for group in (left & right & result, left - right, right - left, left - result)]


def _attention_work(routine: Routine, step: Step, sizes: Sequence[Numbers]) -> tuple[Numbers, Numbers]:
    """Query rows and forward FLOPs, on the rank with the last queries, which see the most keys."""
    queries, keys, values = routine.input_dims[:3]
    rows, seen = _count(sum(queries[:4], ()), sizes), _count(keys[1], sizes)
    if step.attributes["causal"]:
        seen = np.minimum(seen, _count(queries[1], routine.rule.sizes) - _count(queries[1], sizes) / 2)
    if step.attributes["window"]:
        seen = np.minimum(seen, step.attributes["window"])
    return rows, 2 * rows * seen * (_count(keys[3], sizes) + _count(values[3], sizes))


def step_seconds(gpu: GPU, routine: Routine, step: Step, sizes: Sequence[Numbers], ranks: Numbers) -> Numbers:
    """One kernel, where `sizes` are the local sizes of the rule's factors and `ranks` lie along its exchange axes."""
    if step.kernel in ROUTED_STEPS:
        return experts.seconds(gpu, step, experts.load_of(routine, sizes, ranks))
    if step.kernel in ("slice", EXCHANGE):  # a view, and a collective that is priced as one
        return 0.0
    if step.kernel == "einsum":
        batch, m, n, k = _product_shape(step, sizes)
        return matmul_seconds(gpu, step.inputs[0].dtype.name, batch, m, n, k)
    read = step.outputs if step.kernel == "embedding" else step.inputs  # a look-up reads only what it gives
    moved = sum(value_bytes(value, sizes) for value in (*read, *step.outputs))
    if step.kernel in ("attention", "attention_backward"):
        rows, flops = _attention_work(routine, step, sizes)
        work = flops if step.kernel == "attention" else flops * _ATTENTION_BACKWARD_WORK
        return attention_seconds(gpu, step.inputs[0].dtype.name, work, rows, moved)
    return streaming_seconds(gpu, moved)


def step_traffic(
    routine: Routine, step: Step, sizes: Sequence[Numbers], ranks: Numbers
) -> list[tuple[MoveKind, Numbers]]:
    """The collectives that a step runs along the op's exchange axes, and the bytes of each."""
    if step.kernel in ROUTED_STEPS:
        return experts.traffic(step, experts.load_of(routine, sizes, ranks))
    return [(MoveKind.ALL_REDUCE, value_bytes(step.inputs[0], sizes))] if step.kernel == EXCHANGE else []


def step_workspace(routine: Routine, step: Step, sizes: Sequence[Numbers], ranks: Numbers) -> Numbers:
    """The bytes that a step needs while it runs, beyond its inputs and outputs."""
    return experts.workspace_bytes(step, experts.load_of(routine, sizes, ranks)) if step.kernel in ROUTED_STEPS else 0.0


def slot_bytes(routine: Routine, slot: Slot, sizes: Sequence[Numbers], ranks: Numbers) -> Numbers:
    size = _count(slot.factors, sizes) * slot.dtype.itemsize
    if slot.routed:
        load = experts.load_of(routine, sizes, ranks)
        return size / load.sent * load.taken
    return size


def useful_flops(routine: Routine) -> float:
    """The matrix arithmetic of an op's forward and backward pass, without anything that is computed twice."""
    sizes, total = routine.rule.sizes, 0.0
    for step in routine.forward + routine.backward:
        if step.kernel == "einsum":
            total += 2 * float(prod(_product_shape(step, sizes)))
        elif step.kernel in ("attention", "attention_backward"):
            total += float(_attention_work(routine, step, sizes)[1]) * (1 if step.kernel == "attention" else 2)
        elif step.kernel in ROUTED_STEPS:
            total += float(experts.flops(step, experts.load_of(routine, sizes, 1)))
    return total


def graph_flops(graph: Graph, nodes: Iterable[int] | None = None) -> float:
    routines = graph.analysis.routines
    counts = Counter(routines if nodes is None else (routines[node] for node in nodes))
    return sum(useful_flops(routine) * count for routine, count in counts.items())


@lru_cache(maxsize=64)
def best_flops(gpu: GPU, dtype: str) -> float:
    """The rate that no kernel's price beats."""
    size, dtype = 2.0**20, dtype if dtype in gpu.flops else "float32"
    product = matmul_seconds(gpu, dtype, 1, size, size, size)
    return 2 * size**3 / float(min(product, attention_seconds(gpu, dtype, 2 * size**3, size, 0)))


def main_dtype(graph: Graph) -> str:
    """The type in which most of the arithmetic is done."""
    routine = max(set(graph.analysis.routines), key=useful_flops, default=None)
    return routine.slots[routine.output].dtype.name if routine and routine.heavy else "float32"


def optimizer_traffic(optimizer: str, dtype: DType) -> int:
    """Bytes moved for each element: the gradient is read twice, the state read and written, a narrow copy written."""
    wide = widened(dtype)
    return wide.itemsize * (2 + 2 * (1 + OPTIMIZER_MOMENTS[optimizer])) + (dtype.itemsize if wide != dtype else 0)
