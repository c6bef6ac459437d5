"""Replays one list of instructions on the busiest device of a stage: a compute stream and a background stream."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod

from planner.cost.efficiencies import efficiency_of
from planner.cost.kernels import (
    library_workspace,
    optimizer_traffic,
    slot_bytes,
    step_seconds,
    step_traffic,
    step_workspace,
    unfused_bytes,
)
from planner.cost.prices import bucketed_seconds, collective_seconds, streaming_seconds
from planner.cost.site import Site
from planner.cost.tables import ID_BYTES, summing_seconds, update_seconds
from strategy import program as actions
from strategy.graph import Shape
from strategy.layout import Axes, extent
from strategy.ops.experts import ROUTED_STEPS
from strategy.plan import Plan
from strategy.program import Buffer, Instruction, Phase, Place, Sharding
from strategy.routes import MoveKind
from strategy.stack import OURS

_REDUCTIONS = (MoveKind.ALL_REDUCE, MoveKind.REDUCE_SCATTER)


@dataclass
class Timing:
    seconds: float = 0.0
    compute: float = 0.0
    first_use: dict[int, float] = field(default_factory=dict)  # when each weight is first needed
    gradient_done: dict[int, float] = field(default_factory=dict)
    stored: dict[int, float] = field(default_factory=dict)  # when each new weight is in place
    optimizer_start: float = 0.0
    optimizer_end: float = 0.0


@dataclass
class Footprint:
    """Bytes above those held when the pass starts."""

    peak: int = 0
    kept: int = 0  # at its end; negative if it frees more than it leaves
    first_peak: int = 0  # the first time in a step, when it also creates the sums of the gradients
    gradients: int = 0


class Replayer:
    """Stages whose sites are alike share one, and with it the prices that it has worked out.

    A rank that is `alone` has stand-ins for its peers, so its collectives take no time on the wires.
    """

    def __init__(self, plan: Plan, site: Site, alone: bool = False) -> None:
        self._plan, self.site, self._alone, self._stack = plan, site, alone, plan.stack
        self._efficiency = efficiency_of(site.gpu)
        self._workspaces: dict[actions.Call, int] = {}
        self._weight_gradients: set[Buffer] = set()
        self._place = Place(site.shape, (0,) * len(site.shape), plan.micro_batches)
        self._shards: dict[Sharding, Shape] = {}
        self._prices: dict[object, float] = {}
        self._sizes: dict[Buffer, int] = {}
        self._stored_weights: set[Buffer] = set()

    def shard(self, sharding: Sharding) -> Shape:
        if sharding not in self._shards:
            self._shards[sharding] = extent(sharding.box(self._place))
        return self._shards[sharding]

    def size(self, buffer: Buffer) -> int:
        size = self._sizes.get(buffer)
        if size is None:
            size = self._sizes[buffer] = prod(self.shard(buffer.sharding)) * buffer.dtype.itemsize
        return size

    def follow_gradients(self, phase: Phase) -> None:
        """Finds the buffers that carry weights' gradients, and gives them the type that the stack has for them."""
        weights = {}
        for action, reads, writes, _ in phase.instructions:
            if isinstance(action, actions.Gradient):
                weights[writes[0]] = action.tensor
            elif isinstance(action, actions.Reshard) and reads[0] in weights:
                weights[writes[0]] = weights[reads[0]]
        for action, reads, writes, _ in reversed(phase.instructions):
            if isinstance(action, actions.Accumulate):
                weights[reads[0]] = action.tensor
            elif isinstance(action, actions.Reshard | actions.Add) and writes[0] in weights:
                weights |= dict.fromkeys(reads, weights[writes[0]])
        self._weight_gradients.update(weights)
        if not self._stack.wide_gradients:
            self._sizes |= {buffer: self._narrow_size(buffer, weight) for buffer, weight in weights.items()}

    def _narrow_size(self, buffer: Buffer, weight: int) -> int:
        return prod(self.shard(buffer.sharding)) * self._plan.graph.tensors[weight].dtype.itemsize

    def _packed_bytes(self, instruction: Instruction) -> int:
        """Pieces that don't lie one after another are copied into a flat buffer, or out of one."""
        (source,), (result,) = instruction.reads, instruction.writes
        before, after = self.shard(source.sharding), self.shard(result.sharding)
        changed = [factor for factor, pair in enumerate(zip(before, after, strict=True)) if pair[0] != pair[1]]
        is_strided = changed and prod(map(max, before[: changed[-1]], after)) > 1
        return max(self.size(source), self.size(result)) if is_strided else 0

    def _reshard_seconds(self, action: actions.Reshard, instruction: Instruction) -> float:
        source, result = self.size(instruction.reads[0]), self.size(instruction.writes[0])
        kind, axes = action.move
        if kind.is_local:
            return float(streaming_seconds(self.site.gpu, 2 * result))
        link, packed = self.site.link(axes), self._packed_bytes(instruction)
        size = source if kind in (MoveKind.ALL_REDUCE, MoveKind.ALL_TO_ALL) else min(source, result) * link.ranks
        packing = float(streaming_seconds(self.site.gpu, 2 * packed)) if packed else 0.0
        if self._alone:
            return packing
        if action.background:
            return packing + float(bucketed_seconds(kind, size, link, self._stack.bucket_bytes))
        return packing + float(collective_seconds(kind, size, link))

    def _ranks(self, axes: Axes) -> int:
        return prod(self.site.shape[axis] for axis in axes)

    def _dispatch_seconds(self, call: actions.Call) -> float:
        """The all-to-alls inside a step of routed experts, which compute waits for."""
        key = (call, call.exchange_axes)
        if key not in self._prices:
            link = self.site.link(call.exchange_axes)
            moves = step_traffic(call.routine, call.step, self.shard(call.sharding), link.ranks)
            self._prices[key] = float(sum(collective_seconds(kind, size, link) for kind, size in moves))
        return self._prices[key]

    def _size_routed(self, call: actions.Call, writes: tuple[Buffer, ...]) -> int:
        """Notes the sizes of what a step of routed experts writes, and gives its workspace."""
        routine, local = call.routine, (self.shard(call.sharding), self._ranks(call.exchange_axes))
        for value, buffer in zip(call.step.outputs, writes, strict=True):
            self._sizes[buffer] = round(float(slot_bytes(routine, routine.slots[value.slot], *local)))
        return round(float(step_workspace(routine, call.step, *local)))

    def _price(self, instruction: Instruction) -> float:
        action, reads, writes, _ = instruction
        gpu, plan = self.site.gpu, self._plan
        match action:
            case actions.Call(routine, step, sharding, axes):
                return float(step_seconds(gpu, routine, step, self.shard(sharding), self._ranks(axes), self._stack))
            case actions.Reshard():
                return self._reshard_seconds(action, instruction)
            case actions.Add() if reads:
                return float(streaming_seconds(gpu, (len(reads) + 1) * self.size(writes[0])))
            case actions.Accumulate() if self._stack.fused_accumulation:  # the product reads the sum as well
                return float(streaming_seconds(gpu, self.size(reads[0])) - self._efficiency.launch_seconds)
            case actions.Accumulate():  # the first micro-batch's gradient becomes the sum
                return float(streaming_seconds(gpu, 3 * self.size(reads[0]))) * (1 - 1 / plan.micro_batches)
            case actions.Optimize(tensors):
                moved = sum(
                    prod(self.shard(gradient.sharding))
                    * optimizer_traffic(plan.optimizer, plan.graph.tensors[tensor].dtype)
                    for tensor, gradient in zip(tensors, reads[: len(tensors)], strict=True)
                )
                sparse = zip(action.tables, reads[len(tensors) + 1 :: 2], strict=True)
                passes = 1 if self._stack.fused_elementwise else self._efficiency.unfused_passes
                return float(streaming_seconds(gpu, moved * passes)) + sum(
                    self._table_seconds(*one, sums) for one, sums in sparse
                )
            case actions.Collect():
                return float(sum(streaming_seconds(gpu, 2 * self.size(buffer)) for buffer in reads))
            case actions.SumRepeats():
                tokens, *width = self.shard(writes[1].sharding)
                return float(summing_seconds(gpu, tokens, prod(width), reads[1].dtype))
        return 0.0

    def _table_seconds(self, table: int, held: Sharding, sums: Buffer) -> float:
        """A table's update, from its summed rows."""
        graph, (tokens, *width) = self._plan.graph, self.shard(sums.sharding)
        tensor = graph.tensors[table]
        count = len(tensor.factors) - len(width)
        rows = prod(self.shard(held)[:count])
        shard = rows, rows / prod(tensor.factors[:count]), prod(width)
        return float(update_seconds(self.site.gpu, graph.analysis.tables[table], tokens, *shard, tensor.dtype))

    def seconds(self, instruction: Instruction) -> float:
        action, reads, writes, _ = instruction
        key: object = action
        if isinstance(action, actions.Reshard):
            key = (action, reads[0].sharding, writes[0].sharding, self.size(reads[0]))
        elif isinstance(action, actions.Add | actions.Accumulate):
            key = (type(action), *map(self.size, reads))
        elif not isinstance(action, actions.Call | actions.Optimize | actions.TableAction):
            return 0.0
        if key not in self._prices:
            self._prices[key] = self._price(instruction)
        return self._prices[key]

    def timing(self, phase: Phase, gradient_ready: Mapping[int, float] | None = None) -> Timing:
        """`gradient_ready` gives the times, before this pass starts, from which gradients can be reduced."""
        stack, slowdown = self._stack, self._efficiency.overlap_slowdown
        issuing = stack.host_seconds or self._efficiency.host_seconds
        timing, now, host, in_background = Timing(), 0.0, 0.0, 0.0
        background = min(gradient_ready.values(), default=0.0) if gradient_ready else 0.0
        ready: dict[Buffer, float] = {}  # for the buffers that the compute stream does not make
        hidden = self._hidden_seconds(phase) if stack.overlaps_activations else {}
        for position, instruction in enumerate(phase.instructions):
            action, reads, writes, _ = instruction
            seconds = self.seconds(instruction) - (1 - slowdown) * hidden.get(position, 0.0)
            if seconds:  # the host runs ahead of the device, which waits whenever it catches up
                host += issuing
                if host > now:
                    timing.compute, now = timing.compute + host - now, host
            if isinstance(action, actions.Reshard) and action.background and stack.overlaps_weights:
                background = ready[writes[0]] = max(background, ready.get(reads[0], now)) + seconds
                now += slowdown * seconds
                in_background += seconds
            elif isinstance(action, actions.Gradient) and gradient_ready:
                ready[writes[0]] = gradient_ready[action.tensor]
            elif isinstance(action, actions.Store):
                timing.stored[action.tensor] = ready.get(reads[0], now)
            else:
                if not isinstance(action, actions.Accumulate):  # which follows its reduction on that stream
                    for buffer in reads:
                        now = max(now, ready.get(buffer, 0.0))
                now += seconds
                timing.compute += 0.0 if isinstance(action, actions.Reshard) else seconds
                if isinstance(action, actions.Call) and action.exchange_axes and not self._alone:
                    now += self._dispatch_seconds(action)
                elif isinstance(action, actions.Weight):
                    timing.first_use.setdefault(action.tensor, now if stack.overlaps_weights else 0.0)
                elif isinstance(action, actions.Accumulate):
                    timing.gradient_done[action.tensor] = max(now, ready.get(reads[0], 0.0))
                elif isinstance(action, actions.Optimize):
                    timing.optimizer_start, timing.optimizer_end = now - seconds, now
        # What is still in flight at the end goes on behind the next pass, unless the stream can never catch up.
        timing.seconds = max(now, in_background)
        return timing

    def _hidden_seconds(self, phase: Phase) -> dict[int, float]:
        """By position: reductions hide behind the weight gradients just made, and repeated gathers hide wholly."""
        hidden, cover, made = {}, 0.0, set[Buffer]()
        for position, instruction in enumerate(phase.instructions):
            action, reads, writes, _ = instruction
            made.update(writes)
            if isinstance(action, actions.Call) and action.routine.heavy and writes[0] in self._weight_gradients:
                cover = self.seconds(instruction)
            elif isinstance(action, actions.Reshard) and not action.background:
                if action.move.kind in _REDUCTIONS:
                    hidden[position], cover = min(cover, self.seconds(instruction)), 0.0
                elif reads[0] not in made:
                    hidden[position] = self.seconds(instruction)
        return hidden

    def _workspace(self, call: actions.Call) -> int:
        if call not in self._workspaces:
            sizes = self.shard(call.sharding)
            self._workspaces[call] = int(library_workspace(self.site.gpu, call.routine, call.step, sizes))
        return self._workspaces[call]

    def _size_unfused(self, call: actions.Call, writes: tuple[Buffer, ...]) -> None:
        last = max(call.routine.saved, default=None)
        for value, buffer in zip(call.step.outputs, writes, strict=True):
            if value.slot == last and (extra := unfused_bytes(call.routine, self.shard(call.sharding), self._stack)):
                self._sizes[buffer] = prod(self.shard(buffer.sharding)) * buffer.dtype.itemsize + int(extra)

    def footprint(self, phase: Phase) -> Footprint:
        result = Footprint()
        for instruction, frees in zip(phase.instructions, phase.frees, strict=True):
            action, reads, writes, _ = instruction
            workspace = 0
            if isinstance(action, actions.Call) and action.step.kernel in ROUTED_STEPS:
                workspace = self._size_routed(action, writes)
            elif isinstance(action, actions.Call):
                workspace = self._workspace(action)
                if self._stack is not OURS:
                    self._size_unfused(action, writes)
            elif isinstance(action, actions.SumRepeats):  # the sort's keys, and several stages' terms joined
                workspace = self.size(writes[0]) + sum(map(self.size, reads)) * (len(reads) > 2)
            if isinstance(action, actions.Weight):
                self._stored_weights.add(writes[0])
            elif not isinstance(action, actions.Gradient | actions.Collected):  # whose memory is counted already
                for buffer in writes:
                    result.kept += self.size(buffer)
            is_collective = isinstance(action, actions.Reshard) and not action.move.kind.is_local
            level = result.kept + (self._packed_bytes(instruction) if is_collective else workspace)
            if level + result.gradients > result.first_peak:
                result.first_peak = level + result.gradients
            if level > result.peak:
                result.peak = level
            if isinstance(action, actions.Accumulate):
                result.gradients += self.size(reads[0])
            elif isinstance(action, actions.Collect):
                tokens = prod(self.shard(reads[0].sharding))
                result.gradients += (tokens * ID_BYTES + self.size(reads[1])) * self._plan.micro_batches
            for buffer in frees:
                if buffer not in self._stored_weights:
                    result.kept -= self.size(buffer)
        return result
