"""The forward and backward instructions of one chunk, for one micro-batch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from strategy.graph import Read
from strategy.layout import Layout
from strategy.lowering.placement import PlacedRoutine, Placements
from strategy.lowering.tables import rows_layout, step_tokens
from strategy.lowering.writer import Writer
from strategy.plan import Plan
from strategy.program import (
    Accumulate,
    Add,
    Buffer,
    Call,
    Collect,
    Instruction,
    Load,
    Output,
    Receive,
    Reshard,
    Send,
    Sharding,
    Tag,
    Weight,
)
from strategy.recompute import Block, Retention
from strategy.routes import Move, MoveKind
from strategy.routine import Step
from strategy.rule import UNUSED, Kind, Port

_SEED = Sharding((2,), Layout.replicated(1))


class ChunkLowering(Writer):
    def __init__(self, plan: Plan, index: int, placements: Placements) -> None:
        self.stage = plan.stage_of_chunk(index)
        super().__init__(plan.stages[self.stage])
        self.plan, self.index, self.placements = plan, index, placements
        self.graph, self.analysis, self.chunk = plan.graph, plan.graph.analysis, plan.chunks[index]
        self.stored = placements.stored[self.stage]
        self.shared = self.analysis.batching.shared if plan.micro_batches > 1 else frozenset()
        self.seed = self.make(Load(None), (), _SEED, np.dtype(np.int64))
        self.derived: dict[tuple[int, Sharding], Buffer] = {}
        self.sources: dict[int, tuple[Buffer, Port]] = {}  # each tensor as it is produced, received or gathered
        self.hubs: dict[int, Buffer] = {}
        self.slots: dict[int, tuple[PlacedRoutine, dict[int, Buffer]]] = {}
        # For each buffer that is made again rather than held: its instruction, and the block that may do so.
        self.origins: dict[Buffer, tuple[int, Block | None]] = {}
        self.forward_instructions = self.instructions
        self.block_ends: dict[Block, Buffer] = {}  # of the blocks that run again to their end
        self.remade: dict[Buffer, Buffer] = {}
        self.gradients: dict[int, Buffer] = {}

    def forward(self) -> list[Instruction]:
        for block in self.chunk.blocks:
            retention = Retention(self.graph, block, self.plan.stack)
            for index in retention.nodes:
                self.node = index
                self._forward_node(index, block, retention)
            if retention.is_replayed_whole:
                self.block_ends[block] = self.sources[self.graph.nodes[retention.nodes[-1]].output][0]
        for tensor, choice in self.chunk.sends.items():
            buffer = self._read(tensor, self.placements.resting(tensor, self.stage, choice).value)
            for reader in self._chunks_of(self.graph.readers[tensor]):
                self.emit(Send(*self._wire(tensor, reader), Tag(tensor, self.index, reader)), [buffer])
        for name, (tensor, _) in self.graph.outputs.items():
            if self._hands_over(tensor):
                whole = self.placements.sharding(tensor, Layout.replicated(len(self.graph.tensors[tensor].factors)))
                derived = tensor in self.analysis.derived
                self.emit(Output(name), [self._derive(tensor, whole) if derived else self._source(tensor)])
        for weight, tensor in self.graph.updates.items():
            if self.graph.trainable and self._hands_over(tensor):
                new = self.route(tensor, self._source(tensor), self.stored[weight].weight)
                self.emit(Accumulate(weight, owned=False), [new])
        return self.instructions

    def _hands_over(self, tensor: int) -> bool:
        if tensor in self.analysis.derived:
            return self.index == len(self.plan.chunks) - 1
        if tensor in self.graph.weights:
            return self.index == next(index for index, held in enumerate(self.placements.stored) if tensor in held)
        return self.plan.chunk_of[self.graph.producers[tensor]] == self.index

    def _chunks_of(self, reads: Iterable[Read]) -> list[int]:
        return sorted({self.plan.chunk_of[read.node] for read in reads} - {self.index})

    def _wire(self, tensor: int, peer: int) -> tuple[int, Layout]:
        """The stage of another chunk, and the layout of a tensor at its end of the wire."""
        chunk, stage = self.plan.chunks[peer], self.plan.stage_of_chunk(peer)
        choice = chunk.receives[tensor] if peer > self.index else chunk.sends[tensor]
        return stage, self.placements.resting(tensor, stage, choice).value

    def _receive(self, tensor: int, peer: int) -> Buffer:
        choice = self.chunk.sends[tensor] if peer > self.index else self.chunk.receives[tensor]
        sharding = self.placements.sharding(tensor, self.placements.resting(tensor, self.stage, choice).value)
        action = Receive(*self._wire(tensor, peer), Tag(tensor, peer, self.index))
        return self.make(action, (), sharding, self.graph.tensors[tensor].dtype)

    def _forget(self, first: int, block: Block | None) -> None:
        for position in range(first, len(self.instructions)):
            self.origins.update(dict.fromkeys(self.instructions[position].writes, (position, block)))

    def _forward_node(self, index: int, block: Block, retention: Retention) -> None:
        node = self.graph.nodes[index]
        batch_factor = self.analysis.batch.factors.get(index) if self.plan.micro_batches > 1 else None
        placed = self.placements.routine(index, self.stage, self.plan.choices[index], batch_factor)
        slots = {placed.routine.seed: self.seed}
        for position, (tensor, _) in enumerate(node.inputs):
            wanted = placed.shardings[position]
            if tensor in self.analysis.derived:
                made = self._derive(tensor, wanted.laid_out(wanted.layout.completed()))
                slots[position] = self.route(tensor, made, wanted.layout)
            else:
                self._source(tensor)
                first = len(self.instructions)
                slots[position] = self._read(tensor, wanted.layout)
                if retention.remakes(tensor):
                    self._forget(first, block)
            if (index, position) in self.shared:
                slots[position] = self.add([slots[position]], 1 / self.plan.micro_batches)
        first = len(self.instructions)
        self._run(placed, placed.forward, slots)
        if index in retention.forgotten:
            self._forget(first, block)
        self.slots[index] = placed, slots
        self.sources[node.output] = slots[placed.routine.output], placed.output

    def _run(
        self, placed: PlacedRoutine, steps: Sequence[tuple[Step, Call | Reshard | None]], slots: dict[int, Buffer]
    ) -> None:
        for step, action in steps:
            buffers = [slots[value.slot] for value in step.inputs]
            if action is not None:
                results = [Buffer(placed.shardings[value.slot], value.dtype) for value in step.outputs]
                self.emit(action, buffers, results)
                buffers = results
            for value, buffer in zip(step.outputs, buffers, strict=True):
                slots[value.slot] = buffer

    def _source(self, tensor: int) -> Buffer:
        if tensor in self.stored and tensor not in self.sources:
            layouts, first = self.stored[tensor], len(self.instructions)
            sharding = self.placements.sharding(tensor, layouts.weight)
            shard = self.make(Weight(tensor), (), sharding, self.graph.tensors[tensor].dtype)
            self.sources[tensor] = self.route(tensor, shard, layouts.use.value, background=True), layouts.use
            self._forget(first, None)
        elif tensor not in self.sources:
            buffer = self._receive(tensor, self.plan.chunk_of[self.graph.producers[tensor]])
            self.sources[tensor] = buffer, Port(buffer.sharding.layout, buffer.sharding.layout)
        return self.sources[tensor][0]

    def _junction(self, tensor: int) -> Port:
        """Where a tensor's readers get it and add up their gradients."""
        if tensor in self.chunk.hubs:
            return self.placements.resting(tensor, self.stage, self.chunk.hubs[tensor])
        return self.sources[tensor][1]

    def _read(self, tensor: int, layout: Layout) -> Buffer:
        if tensor not in self.hubs:
            self.hubs[tensor] = self.route(tensor, self._source(tensor), self._junction(tensor).value)
        return self.route(tensor, self.hubs[tensor], layout)

    def _derive(self, tensor: int, sharding: Sharding) -> Buffer:
        """Makes a tensor that depends on no parameter, computing only the part that this rank needs."""
        pending = [(tensor, sharding)]
        while pending:
            wanted = pending[-1]
            missing = [] if wanted in self.derived else self._try_deriving(*wanted)
            pending += missing
            if not missing:
                pending.pop()
        return self.derived[tensor, sharding]

    def _try_deriving(self, tensor: int, sharding: Sharding) -> list[tuple[int, Sharding]]:
        """Makes the tensor, or returns the operands that must be made first."""
        dtype = self.graph.tensors[tensor].dtype
        if tensor not in self.graph.producers:
            self.derived[tensor, sharding] = self.make(Load(tensor), (), sharding, dtype)
            return []
        index = self.graph.producers[tensor]
        rule = self.analysis.routines[index].rule
        free = {position: factor for position, factor in enumerate(rule.output) if rule.kinds[factor] is Kind.FREE}
        entries = {axis: factor for position, factor in free.items() for axis in sharding.layout.splits[position]}
        choice = tuple(entries.get(axis, UNUSED) for axis in range(len(self.placements.mesh_shapes[self.stage])))
        batch_factor = None if sharding.batch is None else free.get(sharding.batch)
        placed = self.placements.routine(index, self.stage, choice, batch_factor)
        inputs = self.graph.nodes[index].inputs
        operands = [(operand.tensor, placed.shardings[position]) for position, operand in enumerate(inputs)]
        if missing := [operand for operand in operands if operand not in self.derived]:
            return missing
        slots = {placed.routine.seed: self.seed} | dict(enumerate(self.derived[operand] for operand in operands))
        reader, self.node = self.node, index
        self._run(placed, placed.forward, slots)
        self.node, made = reader, slots[placed.routine.output]
        if made.sharding != sharding:
            made = self.make(Reshard(Move(MoveKind.SLICE, ())), [made], sharding, dtype)
        self.derived[tensor, sharding] = made
        return []

    def backward(self) -> list[Instruction]:
        self.instructions = []
        loss = next(iter(self.graph.outputs.values())).tensor
        if loss in self.analysis.differentiated and self._hands_over(loss):
            one = self.make(Add(), (), Sharding((), Layout(())), self.analysis.gradient_dtype(loss))
            self._add_gradient(loss, one)
        last_reads: dict[int, int] = {}
        for block in self.chunk.blocks:
            for index in range(block.start, block.stop):
                for operand in self.analysis.routines[index].gradients:
                    last_reads.setdefault(self.graph.nodes[index].inputs[operand].tensor, index)
        for block in reversed(self.chunk.blocks):
            if block in self.block_ends:
                self._recall(self.block_ends[block], block)
            for index in reversed(range(block.start, block.stop)):
                if self.graph.nodes[index].output in self.analysis.differentiated:
                    self.node = index
                    self._backward_node(index, block, last_reads)
        for tensor in self.chunk.receives:
            if tensor in self.gradients:
                peer = self.plan.chunk_of[self.graph.producers[tensor]]
                self.emit(Send(*self._wire(tensor, peer), Tag(tensor, self.index, peer)), [self._take_gradient(tensor)])
        return self.instructions

    def _backward_node(self, index: int, block: Block, last_reads: dict[int, int]) -> None:
        node = self.graph.nodes[index]
        placed, slots = self.slots[index]
        routine = placed.routine
        if node.output in self.chunk.sends:
            for peer in self._chunks_of(self.analysis.gradient_reads(node.output)):
                self._add_gradient(node.output, self._receive(node.output, peer))
        grad = slots[routine.output_gradient] = self._take_gradient(node.output)
        if routine.table_optimizer:
            self._collect(index, block, slots[1], grad)
            return
        slots |= {slot: self._recall(slots[slot], block) for slot in sorted(routine.saved)}
        self._run(placed, placed.backward, slots)
        for position, slot in routine.gradients.items():
            share = 1 / self.plan.micro_batches if (index, position) in self.shared else 1.0
            self._add_gradient(node.inputs[position].tensor, self.add([slots[slot]], share))
        for tensor in dict.fromkeys(operand.tensor for operand in node.inputs):
            if tensor in self.stored and last_reads.get(tensor) == index:
                total = self.route(tensor, self._take_gradient(tensor), self.stored[tensor].gradient, background=True)
                is_view = any(step.kernel == "slice" for step in routine.backward)
                self.emit(Accumulate(tensor, owned=total is not grad and not is_view), [total])

    def _collect(self, index: int, block: Block, ids: Buffer, grad: Buffer) -> None:
        """Adds a look-up's term to the sparse gradient of its table."""
        node, rule = self.graph.nodes[index], self.analysis.routines[index].rule
        (table, _), (source, _) = node.inputs
        count = len(rule.inputs[1])
        if source in self.analysis.derived:
            ids = self._derive(source, ids.sharding.laid_out(Layout.replicated(count)))
        else:
            ids = self.route(source, self._recall(ids, block), Layout.replicated(count))
        rows = self.route(node.output, grad, rows_layout(self.plan, table, self.stage, count))
        order = tuple(map(rule.inputs[1].index, rule.output[:count]))
        self.emit(Collect(table, step_tokens(self.plan, table, self.stage), order), [ids, rows])

    def _add_gradient(self, tensor: int, term: Buffer) -> None:
        term = self.route(tensor, term, self._junction(tensor).gradient)
        self.gradients[tensor] = self.add([self.gradients[tensor], term]) if tensor in self.gradients else term

    def _take_gradient(self, tensor: int) -> Buffer:
        return self.route(tensor, self.gradients.pop(tensor), self.sources[tensor][1].gradient)

    def _recall(self, wanted: Buffer, block: Block) -> Buffer:
        """The buffer as it was held, or as made again by repeating the forward instructions that led to it."""

        def is_forgotten(buffer: Buffer) -> bool:
            return buffer in self.origins and self.origins[buffer][1] in (block, None)

        positions: set[int] = set()
        pending = [wanted]
        while pending:
            buffer = pending.pop()
            if is_forgotten(buffer) and buffer not in self.remade and self.origins[buffer][0] not in positions:
                positions.add(self.origins[buffer][0])
                pending += self.forward_instructions[self.origins[buffer][0]].reads
        for position in sorted(positions):
            action, reads, writes, node = self.forward_instructions[position]
            copies = tuple(Buffer(buffer.sharding, buffer.dtype) for buffer in writes)
            reads = tuple(self.remade[buffer] if is_forgotten(buffer) else buffer for buffer in reads)
            self.instructions.append(Instruction(action, reads, copies, node))
            self.remade.update(zip(writes, copies, strict=True))
        return self.remade[wanted] if is_forgotten(wanted) else wanted
