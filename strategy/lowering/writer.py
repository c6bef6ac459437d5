"""A growing list of instructions for one stage."""

from __future__ import annotations

from collections.abc import Sequence

from strategy.graph import DType
from strategy.layout import Layout
from strategy.plan import StagePlan
from strategy.program import Action, Add, Buffer, Instruction, Reshard, Sharding
from strategy.routes import move_between, plain_route


class Writer:
    def __init__(self, stage: StagePlan) -> None:
        self._routes = stage.routes
        self.instructions: list[Instruction] = []
        self.node = -1

    def emit(self, action: Action, reads: Sequence[Buffer] = (), writes: Sequence[Buffer] = ()) -> None:
        self.instructions.append(Instruction(action, tuple(reads), tuple(writes), self.node))

    def make(self, action: Action, reads: Sequence[Buffer], sharding: Sharding, dtype: DType) -> Buffer:
        result = Buffer(sharding, dtype)
        self.emit(action, reads, [result])
        return result

    def add(self, terms: Sequence[Buffer], scale: float = 1.0) -> Buffer:
        if len(terms) == 1 and scale == 1.0:
            return terms[0]
        return self.make(Add(scale), terms, terms[0].sharding, terms[0].dtype)

    def route(self, tensor: int, buffer: Buffer, target: Layout, background: bool = False) -> Buffer:
        source = buffer.sharding.layout
        if source == target:
            return buffer
        for layout in self._routes.get((tensor, source, target)) or plain_route(source, target):
            move = move_between(buffer.sharding.layout, layout)
            if move is None:
                raise ValueError(f"no single move leads from {buffer.sharding.layout} to {layout}")
            buffer = self.make(
                Reshard(move, "sum", background), [buffer], buffer.sharding.laid_out(layout), buffer.dtype
            )
        return buffer
