"""Finds ids and labels that are out of range, before a step starts.

A rank's kernels cannot tell such an index from one that belongs to another rank's shard, and would read it as zeros.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from cuda_kernels import open_backend
from mesh.errors import InputError
from planner.runtime.arrays import on_host
from planner.runtime.assembly import HostArray
from planner.runtime.calls import BoundCall
from strategy.graph import Graph, Node, is_float
from strategy.layout import Layout
from strategy.program import Call, Place, Sharding
from strategy.routine import EXCHANGE

# For the ops whose second operand is an index: what it is called, and the dimension of the first that it picks from.
_INDEXED = {"embedding": ("index", 0), "cross_entropy": ("label", -1)}


class IndexCheck:
    """Computes on the host every index that follows from inputs, constants and integer parameters."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._backend = graph, open_backend("cpu")
        known = {*graph.inputs.values(), *graph.constants}
        known.update(index for index in graph.weights if not is_float(graph.tensors[index].dtype))
        self._checked: set[int] = set()
        for index, node in enumerate(graph.nodes):
            if node.op in _INDEXED and node.inputs[1].tensor in known:
                self._checked.add(index)
            if node.op != "experts" and all(operand.tensor in known for operand in node.inputs):
                known.add(node.output)
        self._needed = {graph.nodes[index].inputs[1].tensor for index in self._checked}
        self._calls: dict[int, list[BoundCall | None]] = {}
        for index, node in reversed(list(enumerate(graph.nodes))):
            if node.output in self._needed:
                self._needed.update(operand.tensor for operand in node.inputs)
                self._calls[index] = self._bind(index)
        self._order = sorted({*self._checked, *self._calls})

    def _bind(self, index: int) -> list[BoundCall | None]:
        routine = self._graph.analysis.routines[index]
        whole = Sharding(routine.rule.sizes, Layout.replicated(len(routine.rule.sizes)))
        return [
            None
            if step.kernel == EXCHANGE
            else BoundCall(Call(routine, step, whole), Place((), ()), self._backend.kernels)
            for step in routine.forward
        ]

    def sources(self, arrays: Mapping[int, Any]) -> dict[int, HostArray]:
        """Host copies of those among the arrays on which some index depends."""
        tensors = self._graph.tensors
        return {
            index: on_host(array).astype(tensors[index].dtype).reshape(tensors[index].factors)
            for index, array in arrays.items()
            if index in self._needed
        }

    def __call__(self, arrays: Mapping[int, Any], seed: tuple[int, int]) -> None:
        graph = self._graph
        with self._backend.activate():
            values = self.sources({**graph.constants, **arrays})
            for index in self._order:
                node = graph.nodes[index]
                if index in self._checked:
                    self._check(node, values[node.inputs[1].tensor])
                if index in self._calls:
                    values[node.output] = self._evaluate(index, values, seed)

    def _evaluate(self, index: int, values: Mapping[int, HostArray], seed: tuple[int, int]) -> HostArray:
        routine = self._graph.analysis.routines[index]
        slots = dict(enumerate(values[operand.tensor] for operand in self._graph.nodes[index].inputs))
        slots[routine.seed] = np.array(seed, np.int64)
        for step, call in zip(routine.forward, self._calls[index], strict=True):
            operands = [slots[value.slot] for value in step.inputs]
            results = call(operands, index) if call else operands
            slots.update(zip((value.slot for value in step.outputs), results, strict=True))
        return slots[routine.output]

    def _check(self, node: Node, ids: HostArray) -> None:
        what, dimension = _INDEXED[node.op]
        size = self._graph.shape_of(node.inputs[0])[dimension]
        ignored = dict(node.attributes).get("ignore_index")
        outside = ids[((ids < 0) | (ids >= size)) & (ids != (ignored or 0))]
        if outside.size:
            origins = " and ".join(map(repr, self._origins(node.inputs[1].tensor))) or "a constant"
            alternative = "" if ignored is None else f", or {ignored} to be ignored"
            raise InputError(
                f"The {what} {outside.flat[0]}, which {node.name} gets from {origins}, is out of range. "
                f"It must be from 0 to {size - 1}{alternative}."
            )

    def _origins(self, tensor: int) -> list[str]:
        graph, reached = self._graph, {tensor}
        for node in reversed(graph.nodes):
            if node.output in reached:
                reached.update(operand.tensor for operand in node.inputs)
        return [name for name, index in {**graph.inputs, **graph.parameters}.items() if index in reached]
