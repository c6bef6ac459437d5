"""Which ops of a block run again in the backward pass, and so which activations are held until then."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple

from strategy.graph import Graph, Read


class Recompute(StrEnum):
    NONE = "none"
    SELECTIVE = "selective"  # the ops, such as norms and activations, that are cheap and save their inputs anyway
    FULL = "full"


class Block(NamedTuple):
    """The nodes from `start` up to `stop`."""

    start: int
    stop: int
    recompute: Recompute = Recompute.NONE


class Retention:
    def __init__(self, graph: Graph, block: Block) -> None:
        self._graph, analysis = graph, graph.analysis
        self.nodes = [i for i in range(block.start, block.stop) if graph.nodes[i].output not in analysis.derived]
        self.forgotten = {index for index in self.nodes if self._forgets(index, block.recompute)}
        self.replayed: set[int] = set()
        for index in reversed(self.nodes):
            routine = analysis.routines[index]
            reads = [read for read in graph.readers[graph.nodes[index].output] if read.node < block.stop]
            if index in self.forgotten and (
                any(slot > routine.seed for slot in routine.saved) or any(map(self.needs, reads))
            ):
                self.replayed.add(index)

    def _forgets(self, index: int, recompute: Recompute) -> bool:
        if recompute is not Recompute.SELECTIVE:
            return recompute is Recompute.FULL
        graph = self._graph
        routine = graph.analysis.routines[index]
        return not routine.heavy and all(
            position in routine.saved or operand.tensor in graph.weights or operand.tensor in graph.analysis.derived
            for position, operand in enumerate(graph.nodes[index].inputs)
        )

    def needs(self, read: Read) -> bool:
        """Whether the backward pass uses this operand, held or made again."""
        return read.node in self.replayed or read.operand in self._graph.analysis.routines[read.node].saved

    def remakes(self, tensor: int) -> bool:
        """Whether the block's readers get this tensor made again, and sent along its routes again."""
        return self._graph.producers.get(tensor) in self.forgotten
