"""What follows from a graph alone: each node's routine, what takes a gradient, and where the batch goes."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import NamedTuple

from strategy.graph import DType, Graph, Node, Read, is_float, widened
from strategy.ops import OPS
from strategy.routine import Emitter, Routine
from strategy.rule import Kind, factor_rule


class Trail(NamedTuple):
    """Where a factor of the inputs goes: its position in each tensor, and its index in each node's rule."""

    positions: Mapping[int, int]
    factors: Mapping[int, int]


class Batching(NamedTuple):
    """Whether the batch can run as micro-batches whose results are added up."""

    obstacle: str | None
    summed: frozenset[int] = frozenset()  # tensors of which each micro-batch gives one term
    shared: frozenset[Read] = frozenset()  # terms, such as a penalty, that each micro-batch adds a share of


class Analysis:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._routines: dict[Hashable, Routine] = {}
        # Derived tensors depend on no parameter. They are made where they are used, so they tie no layers together.
        self.derived = {*graph.inputs.values(), *graph.constants}
        varying = set(graph.trainable)
        for node in graph.nodes:
            if not OPS[node.op].heavy and all(operand.tensor in self.derived for operand in node.inputs):
                self.derived.add(node.output)
            elif is_float(graph.tensors[node.output].dtype) and self._routine(node, varying).gradients:
                varying.add(node.output)
        self.planned = [index for index, node in enumerate(graph.nodes) if node.output not in self.derived]

        # A tensor takes a gradient if it depends on a trainable weight and the loss depends on it.
        self.differentiated = {operand.tensor for operand in list(graph.outputs.values())[:1]} & varying
        self.routines: list[Routine] = []
        for node in reversed(graph.nodes):
            routine = self._routine(node, varying if node.output in self.differentiated else set())
            self.differentiated.update(node.inputs[operand].tensor for operand in routine.gradients)
            self.routines.append(routine)
        self.routines.reverse()
        self.tables = {table: name for table, name in graph.table_optimizers.items() if table in self.differentiated}

    def _routine(self, node: Node, varying: set[int]) -> Routine:
        graph = self.graph
        tensors = [graph.tensors[index] for index in (*(operand.tensor for operand in node.inputs), node.output)]
        gradient_dtypes = {
            position: self.gradient_dtype(operand.tensor)
            for position, operand in enumerate(node.inputs)
            if operand.tensor in varying
        }
        views = tuple(operand.axes for operand in node.inputs)
        key = (node.op, node.attributes, views, tuple(one[1:] for one in tensors), tuple(gradient_dtypes.items()))
        optimizer = graph.table_optimizers.get(node.inputs[0].tensor) if 0 in gradient_dtypes else None
        if (key, optimizer) not in self._routines:
            op, attributes = OPS[node.op], dict(node.attributes)
            signature = op.signature(attributes, [len(view) for view in views], len(tensors[-1].dims))
            rule, dims = factor_rule(graph, node, signature)
            emitter = Emitter(rule, attributes, dims, [tensor.dtype for tensor in tensors], gradient_dtypes)
            routine = emitter.record(node.op, op)
            self._routines[key, optimizer] = routine.with_sparse_gradient(optimizer) if optimizer else routine
        return self._routines[key, optimizer]

    def gradient_dtype(self, tensor: int) -> DType:
        dtype = self.graph.tensors[tensor].dtype
        return widened(dtype) if tensor in self.graph.weights else dtype

    def gradient_reads(self, tensor: int) -> list[Read]:
        """The reads of a tensor that contribute to its gradient."""
        return [read for read in self.graph.readers[tensor] if read.operand in self.routines[read.node].gradients]

    @cached_property
    def batch(self) -> Trail:
        marked = dict(self.graph.batch_axes)
        while True:
            trail = self._follow(marked)
            if not (repeated := self._repeated_for_each_row(trail)):
                return trail
            marked |= repeated

    def _repeated_for_each_row(self, trail: Trail) -> dict[int, int]:
        """Tensors that meet the batch with a row for each of its rows but take none from it, as a class token does."""
        found: dict[int, int] = {}
        pending = [(index, trail.factors[index]) for index in self.planned if index in trail.factors]
        while pending:
            index, factor = pending.pop()
            for (tensor, _), factors in zip(
                self.graph.nodes[index].inputs, self.routines[index].rule.inputs, strict=True
            ):
                is_new = tensor not in trail.positions and tensor not in found and tensor not in self.derived
                if is_new and factor in factors and (producer := self.graph.producers.get(tensor)) is not None:
                    found[tensor] = factors.index(factor)
                    pending.append((producer, self.routines[producer].rule.output[found[tensor]]))
        return found

    @cached_property
    def sequence(self) -> Trail:
        return self._follow(self.graph.sequence_axes)

    def _follow(self, marked: Mapping[int, int]) -> Trail:
        positions, factors = dict(marked), {}
        for index, (node, routine) in enumerate(zip(self.graph.nodes, self.routines, strict=True)):
            carriers = [
                (operand.tensor in self.derived, position, routine.rule.inputs[position][positions[operand.tensor]])
                for position, operand in enumerate(node.inputs)
                if operand.tensor in positions
            ]
            if carriers:
                factors[index] = factor = min(carriers)[-1]
                if factor in routine.rule.output:
                    positions[node.output] = routine.rule.output.index(factor)
            elif node.output in marked:
                factors[index] = routine.rule.output[marked[node.output]]
        return Trail(positions, factors)

    @cached_property
    def batching(self) -> Batching:
        graph = self.graph
        summed: set[int] = set()
        shared: set[Read] = set()
        for index in self.planned:
            node, rule, factor = graph.nodes[index], self.routines[index].rule, self.batch.factors.get(index)
            terms = {position for position, operand in enumerate(node.inputs) if operand.tensor in summed}
            if factor is not None:
                if terms or not self._keeps_rows_apart(index, factor):
                    return Batching(f"{node.name} couples the rows of a batch")
                if rule.kinds[factor] is Kind.REDUCED:
                    summed.add(node.output)
            elif terms:
                group = next((group for group in rule.linear if terms.issubset(group)), None)
                if group is None:
                    return Batching(f"{node.name} is not linear in a sum over the batch")
                shared.update(Read(index, position) for position in group if position not in terms)
                summed.add(node.output)
        if graph.trainable and next(iter(graph.outputs.values())).tensor not in summed:
            return Batching("the loss is not a sum over the rows of a batch")
        if graph.trainable and graph.updates:
            return Batching(f"{graph.tensors[min(graph.updates)].name} is updated once a step, from the whole batch")
        if not self.batch.factors:
            return Batching("the inputs have no batch of several rows")
        return Batching(None, frozenset(summed), frozenset(shared))

    def _keeps_rows_apart(self, index: int, factor: int) -> bool:
        rule = self.routines[index].rule
        return rule.kinds[factor] in (Kind.FREE, Kind.REDUCED) and all(
            self.batch.positions.get(operand.tensor) == (factors.index(factor) if factor in factors else None)
            for operand, factors in zip(self.graph.nodes[index].inputs, rule.inputs, strict=True)
            if operand.tensor not in self.derived
        )
