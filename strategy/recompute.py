"""Which ops of a block run again in the backward pass, and so which activations are held until then."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple

from strategy.graph import Graph, Read
from strategy.stack import OURS, Selective, Stack


class Recompute(StrEnum):
    NONE = "none"
    SELECTIVE = "selective"  # what the stack's `Selective` says
    FULL = "full"


class Block(NamedTuple):
    """The nodes from `start` up to `stop`."""

    start: int
    stop: int
    recompute: Recompute = Recompute.NONE


class Retention:
    def __init__(self, graph: Graph, block: Block, stack: Stack = OURS) -> None:
        self._graph, analysis = graph, graph.analysis
        self.nodes = [i for i in range(block.start, block.stop) if graph.nodes[i].output not in analysis.derived]
        self.forgotten = self._forgotten(block.recompute, stack.selective)
        # Their outputs are held as they were made, and sent along their routes again.
        norms = {index for index in self.nodes if graph.nodes[index].op == "norm"} if stack.regathers_inputs else set()
        self.regathered = norms - self.forgotten
        self.is_replayed_whole = stack.replays_whole_blocks and block.recompute is Recompute.FULL and bool(self.nodes)
        self.replayed = set(self.nodes if self.is_replayed_whole else ())
        for index in reversed(self.nodes):
            routine = analysis.routines[index]
            reads = [read for read in graph.readers[graph.nodes[index].output] if read.node < block.stop]
            if index in self.forgotten and (
                any(slot > routine.seed for slot in routine.saved) or any(map(self.needs, reads))
            ):
                self.replayed.add(index)

    def _forgotten(self, recompute: Recompute, selective: Selective) -> set[int]:
        if recompute is not Recompute.SELECTIVE:
            return set(self.nodes if recompute is Recompute.FULL else ())
        if selective is Selective.CHEAP:
            return set(filter(self._is_cheap, self.nodes))
        attention = {index for index in self.nodes if self._graph.nodes[index].op == "attention"}
        if selective is Selective.ATTENTION:
            return attention
        products = [i for i in self.nodes if self._graph.analysis.routines[i].heavy and i not in attention]
        return set(self.nodes).difference(attention, products[::2])

    def _is_cheap(self, index: int) -> bool:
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
        """Whether the block's readers get this tensor along its routes again, made again if need be."""
        producer = self._graph.producers.get(tensor)
        return producer in self.forgotten or producer in self.regathered
