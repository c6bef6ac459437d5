"""A stage's peak memory, from the lifetimes of its program's buffers over a whole step."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from math import prod
from typing import NamedTuple

from planner.cost.pipeline import PassKey
from planner.cost.sizes import Sizes
from planner.cost.tables import ID_BYTES
from strategy import program as actions
from strategy.graph import widened
from strategy.lowering.ordering import PRESSING_BUCKETS
from strategy.plan import Memory, Plan
from strategy.program import Buffer, Phase, Sharding, StageProgram
from strategy.stack import OURS
from strategy.storage import OPTIMIZER_MOMENTS
from strategy.tables import TABLE_MOMENTS


class _Event(Enum):
    """What changes memory by an amount that depends on the pass's place in the step."""

    CREATE = auto()  # a gradient's sum of `size` bytes, in the first such pass
    COMPLETE = auto()  # the sum of the weight `number`, whose reduction starts in the last such pass
    START = auto()  # a background collective of `size` bytes, which holds on to `number` bytes until it is waited for
    WAIT = auto()  # for all background collectives but the latest `number`
    END = auto()


class _Mark(NamedTuple):
    peak: int  # since the previous mark, above the bytes held when the pass started
    event: _Event
    size: int = 0
    number: int = 0


class _Footprint(NamedTuple):
    marks: list[_Mark]
    kept: int  # at its end; negative if it frees more than it leaves


class _Reduction(NamedTuple):
    before: int
    packed: int
    after: int


class _Bucket(NamedTuple):
    requests: int = 0
    size: int = 0
    held: int = 0


@dataclass
class _InFlight:
    """Follows `planner.runtime.background`: collectives travel in buckets, and their sources live until the wait."""

    buckets: list[_Bucket] = field(default_factory=list)

    @property
    def held(self) -> int:
        return sum(bucket.held for bucket in self.buckets)

    def start(self, size: int, held: int) -> None:
        is_open = self.buckets and self.buckets[-1].size < OURS.bucket_bytes
        last = self.buckets.pop() if is_open else _Bucket()
        self.buckets.append(_Bucket(last.requests + 1, last.size + size, last.held + held))
        while sum(one.held > 0 and one.size >= OURS.bucket_bytes for one in self.buckets) > PRESSING_BUCKETS:
            del self.buckets[0]

    def wait(self, later: int) -> None:
        while sum(bucket.requests for bucket in self.buckets) > later:
            del self.buckets[0]


def stage_memory(plan: Plan, stage: StageProgram, sizes: Sizes) -> Memory:
    overlaps = plan.stack == OURS and plan.devices.device_count > 1
    unowned: set[Buffer] = set()  # stored weights, gradients' sums, and buffers that live on under another name
    reductions = _early_reductions(stage.update, sizes, unowned) if overlaps else {}
    footprints = {key: _footprint(plan, phase, sizes, unowned, overlaps) for key, phase in stage.passes.items()}
    lasts = {task[:2]: position for position, task in enumerate(stage.tasks)}
    completing = {
        mark.number: key
        for key in sorted(lasts, key=lasts.__getitem__)
        for mark in footprints[key].marks
        if mark.event is _Event.COMPLETE and mark.number in reductions
    }
    # Where the products add to the gradients' sums, those stand from the start.
    started = set(footprints if plan.stack.fused_accumulation else ())
    gradients = sum(mark.size for key in started for mark in footprints[key].marks if mark.event is _Event.CREATE)
    held, moments = 0, []
    in_flight: tuple[_Bucket, ...] = ()
    known: dict[tuple[PassKey, bool, bool, tuple[_Bucket, ...]], tuple[int, int, tuple[_Bucket, ...]]] = {}
    for position, task in enumerate(stage.tasks):
        key, footprint = task[:2], footprints[task[:2]]
        is_first, is_last = key not in started, position == lasts[key]
        if (case := (key, is_first, is_last, in_flight)) not in known:
            due = {weight: reductions[weight] for weight in completing if is_last and completing[weight] == key}
            known[case] = _replay(footprint, is_first, due, in_flight)
        peak, grown, in_flight = known[case]
        moments.append((gradients + held + peak, gradients, max(held, held + footprint.kept)))
        started.add(key)
        held, gradients = held + footprint.kept, gradients + grown
    update = _footprint(plan, stage.update, sizes, unowned, overlaps=False)
    moments.append((gradients + max(mark.peak for mark in update.marks), gradients, 0))
    total, gradients, activations = max(moments)
    weights, optimizer = _state_bytes(plan, stage, sizes)
    return Memory(weights, gradients, optimizer, activations, total - gradients - activations)


def _state_bytes(plan: Plan, stage: StageProgram, sizes: Sizes) -> tuple[int, int]:
    graph = plan.graph
    weights = optimizer = 0
    for index, layouts in stage.weights.items():
        tensor = graph.tensors[index]
        weights += prod(sizes.shard(Sharding(tensor.factors, layouts.weight))) * tensor.dtype.itemsize
        if index in graph.analysis.differentiated:
            states = TABLE_MOMENTS if index in graph.analysis.tables else OPTIMIZER_MOMENTS[plan.optimizer]
            copies = states + (not layouts.is_own_master(tensor.dtype))
            elements = prod(sizes.shard(Sharding(tensor.factors, layouts.state)))
            optimizer += copies * elements * widened(tensor.dtype).itemsize
    return weights, optimizer


def _early_reductions(update: Phase, sizes: Sizes, unowned: set[Buffer]) -> dict[int, _Reduction]:
    """For each weight whose gradient's sum is reduced.

    With a process for each rank, reductions start during the last backward pass, and new weights are gathered in
    place of the old during the next step. So neither takes memory in the update.
    """
    sums: dict[Buffer, int] = {}
    reductions: dict[int, _Reduction] = {}
    for instruction in update.instructions:
        action, reads, writes, _ = instruction
        if isinstance(action, actions.Gradient):
            sums[writes[0]] = action.tensor
            unowned.update(writes)
        elif isinstance(action, actions.Reshard) and action.background:
            unowned.update(writes)
            if reads[0] in sums:
                weight = sums[writes[0]] = sums[reads[0]]
                first = _Reduction(sizes.size(reads[0]), sizes.workspace(instruction), 0)
                reductions[weight] = reductions.get(weight, first)._replace(after=sizes.size(writes[0]))
    return reductions


def _footprint(plan: Plan, phase: Phase, sizes: Sizes, unowned: set[Buffer], overlaps: bool) -> _Footprint:
    marks: list[_Mark] = []
    kept = peak = starts = 0
    pending: dict[Buffer, int] = {}  # the results of background collectives, and how many had started by then

    def mark(event: _Event, size: int = 0, number: int = 0) -> None:
        nonlocal peak
        marks.append(_Mark(peak, event, size, number))
        peak = kept

    for instruction, frees in zip(phase.instructions, phase.frees, strict=True):
        action, reads, writes, _ = instruction
        is_background = isinstance(action, actions.Reshard) and action.background
        if pending and not is_background and not isinstance(action, actions.Accumulate):
            for buffer in reads:
                if buffer in pending:
                    mark(_Event.WAIT, number=starts - pending.pop(buffer))
        workspace = 0 if writes and writes[0] in unowned else sizes.workspace(instruction)
        if isinstance(action, actions.Weight | actions.RunningSum):
            unowned.add(writes[0])
            if isinstance(action, actions.RunningSum):
                mark(_Event.CREATE, sizes.size(writes[0]))
        elif isinstance(action, actions.Call) and action.adds:  # its result takes the memory of its last read
            unowned.add(writes[0] if reads[-1] in unowned else reads[-1])
        elif not isinstance(action, actions.Gradient | actions.Collected):  # whose memory is counted already
            for buffer in writes:
                kept += 0 if buffer in unowned else sizes.size(buffer)
        peak = max(peak, kept + workspace)
        for buffer in frees:
            kept -= 0 if buffer in unowned else sizes.size(buffer)
        if is_background and overlaps:
            before, after = sizes.size(reads[0]), sizes.size(writes[0])
            pending[writes[0]] = starts = starts + 1
            mark(_Event.START, max(before, after), before + after + workspace if after <= before else 0)
        elif isinstance(action, actions.Accumulate):
            if reads[0] not in unowned:
                mark(_Event.CREATE, sizes.size(reads[0]))
            mark(_Event.COMPLETE, number=action.tensor)
        elif isinstance(action, actions.Collect):
            tokens = prod(sizes.shard(reads[0].sharding))
            mark(_Event.CREATE, (tokens * ID_BYTES + sizes.size(reads[1])) * plan.micro_batches)
    mark(_Event.END)
    return _Footprint(marks, kept)


def _replay(
    footprint: _Footprint, is_first: bool, reductions: dict[int, _Reduction], buckets: tuple[_Bucket, ...]
) -> tuple[int, int, tuple[_Bucket, ...]]:
    """A pass's peak, how much it adds to the gradients, and what it leaves in flight."""
    in_flight, grown, peak = _InFlight(list(buckets)), 0, 0
    for level, event, size, number in footprint.marks:
        if event is _Event.COMPLETE and number in reductions:
            before, packed, after = reductions[number]
            peak = max(peak, level + grown + in_flight.held + packed + after)
            in_flight.start(before, before + packed)
            grown += after - before
            continue
        peak = max(peak, level + grown + in_flight.held)
        if event is _Event.CREATE and is_first:
            grown += size
        elif event is _Event.START:
            in_flight.start(size, number)
        elif event is _Event.WAIT:
            in_flight.wait(number)
    return peak, grown, tuple(in_flight.buckets)
