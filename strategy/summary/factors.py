"""Plain words for what a mesh axis does to an op."""

from __future__ import annotations

from collections.abc import Iterator

from strategy.graph import Graph
from strategy.rule import PASSING, Kind

Spot = tuple[int, int]  # a node, and a factor of its rule


class FactorNames:
    """Ops that give a factor a meaning, as attention does to heads, lend the name to all that share the factor."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._routines = graph, graph.analysis.routines
        self._names: dict[Spot, str] = {}
        for name, trail in (("batch", graph.analysis.batch), ("sequence", graph.analysis.sequence)):
            self._names |= dict.fromkeys(trail.factors.items(), name)
        for index in graph.analysis.planned:
            for dim, name in self._meanings(index):
                for factor in dim:
                    self._spread((index, factor), name.format(self._routines[index].rule.sizes[factor]))

    def describe(self, node: int, entry: int) -> str:
        if entry < 0:
            return "partial sum" if entry <= PASSING else "replicated"
        return " + ".join(dict.fromkeys(self._name(node, one) for one in self._routines[node].rule.split_by(entry)))

    def _name(self, node: int, factor: int) -> str:
        routine = self._routines[node]
        if (node, factor) in self._names:
            return self._names[node, factor]
        if not routine.heavy:
            return "features"
        return "input features" if routine.rule.kinds[factor] is Kind.REDUCED else "output features"

    def _meanings(self, index: int) -> Iterator[tuple[tuple[int, ...], str]]:
        """Dimensions of the op, each with a name that may have a place for the size."""
        node, dims = self._graph.nodes[index], self._routines[index].input_dims
        if node.op == "attention":
            _, _, shared, group, width = dims[0]
            yield shared, "KV heads ({})" if group else "heads ({})"
            yield group, "query groups ({})" if shared else "heads ({})"
            yield width + dims[2][3], "head width"
        elif node.op == "experts":
            experts, features, _ = dims[3]
            yield experts, "experts ({})"
            yield features, "expert features"
        elif node.op == "embedding":
            yield dims[0][0], "vocabulary" if node.inputs[1].tensor in self._graph.inputs.values() else "table rows"
        elif node.op == "cross_entropy":
            yield dims[0][-1], "vocabulary" if self._graph.sequence_axes else "classes"

    def _spread(self, start: Spot, name: str) -> None:
        graph, pending = self._graph, [start]
        while pending:
            index, factor = spot = pending.pop()
            if spot in self._names:
                continue
            self._names[spot] = name
            node, rule = graph.nodes[index], self._routines[index].rule
            tensors = [*(operand.tensor for operand in node.inputs), node.output]
            for tensor, factors in zip(tensors, (*rule.inputs, rule.output), strict=True):
                if factor in factors:
                    pending += self._spots(tensor, factors.index(factor))

    def _spots(self, tensor: int, position: int) -> Iterator[Spot]:
        if (producer := self._graph.producers.get(tensor)) is not None:
            yield producer, self._routines[producer].rule.output[position]
        for reader, operand in self._graph.readers[tensor]:
            yield reader, self._routines[reader].rule.inputs[operand][position]
