"""Peephole passes over a chunk's instructions. Each saves trips through memory, and none holds a tensor longer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod

from strategy.layout import Layout
from strategy.lowering.chains import CHEAP_OPS, Chains, restated
from strategy.program import (
    Accumulate,
    Action,
    Add,
    Buffer,
    Call,
    Instruction,
    Load,
    RunningSum,
    Sharding,
    Weight,
)
from strategy.routine import Step

_ADDING_KERNELS = ("einsum", "embedding_backward")
_BETWEEN_KERNELS = (Weight, Load, Accumulate)  # next to nothing is allocated while these run
_SUM = Add()


def _runs(action: Action, *kernels: str) -> bool:
    return isinstance(action, Call) and action.step.kernel in kernels


class _Code:
    """The instructions of consecutive passes, by position, and who reads each buffer."""

    def __init__(self, passes: Sequence[Sequence[Instruction]]) -> None:
        self.at = dict(enumerate(one for part in passes for one in part))
        self._ends = list(accumulate(map(len, passes)))
        self.readers: defaultdict[Buffer, list[int]] = defaultdict(list)
        self.writers: dict[Buffer, int] = {}
        self.preceding: dict[int, Instruction] = {}  # new ones, each of which goes just before a position
        for position, (_, reads, writes, _) in self.at.items():
            for buffer in reads:
                self.readers[buffer].append(position)
            for buffer in writes:
                self.writers[buffer] = position

    def remove(self, position: int) -> None:
        for buffer in self.at.pop(position).reads:
            self.readers[buffer].remove(position)

    def rewrite(self, position: int, action: Action, reads: Sequence[Buffer], writes: Sequence[Buffer] = ()) -> None:
        old = self.at[position]
        self.remove(position)
        self.at[position] = Instruction(action, tuple(reads), tuple(writes or old.writes), old.node)
        for buffer in reads:
            self.readers[buffer].append(position)
        for buffer in writes:
            self.writers[buffer] = position

    def is_read_once(self, buffer: Buffer) -> bool:
        return len(self.readers[buffer]) == 1

    def maker(self, buffer: Buffer) -> Instruction:
        return self.at[self.writers[buffer]]

    def are_adjacent(self, first: int, second: int) -> bool:
        between = (self.at[at].action for at in range(first + 1, second) if at in self.at)
        return all(isinstance(action, _BETWEEN_KERNELS) for action in between) and not any(
            first < end <= second for end in self._ends
        )

    def passes(self) -> list[list[Instruction]]:
        result = []
        for start, end in zip([0, *self._ends], self._ends, strict=False):
            part = []
            for position in range(start, end):
                if position in self.preceding:
                    part.append(self.preceding[position])
                if position in self.at:
                    part.append(self.at[position])
            result.append(part)
        return result


class Fusion:
    """One serves all chunks of a plan, so that calls which look alike stay one object."""

    def __init__(self, micro_batches: int) -> None:
        self._has_running_sums = micro_batches > 1
        self._chains = Chains()
        self._adding: dict[Call, Call] = {}
        self._concatenations: dict[tuple[Call, ...], Call | None] = {}

    def __call__(self, passes: Sequence[Sequence[Instruction]]) -> list[list[Instruction]]:
        code = _Code(passes)
        sums, formulas, accumulations = [], [], []
        for position, (action, reads, writes, _) in code.at.items():
            if isinstance(action, Call):
                if action.step.kernel == "elementwise" and len(writes) == 1:
                    formulas.append(position)
            elif isinstance(action, Add) and reads:
                formulas.append(position)
                if action == _SUM:
                    sums.append(position)
            elif isinstance(action, Accumulate) and self._has_running_sums:
                accumulations.append(position)
        self._concatenate_slices(code, sums)
        for position in sums:
            if position in code.at and code.at[position].action == _SUM:
                self._add_in_kernel(code, position)
        for position in accumulations:
            self._continue_sum(code, position)
        for position in formulas:
            if position in code.at and _is_formula(code.at[position].action):
                self._inline(code, position)
        return code.passes()

    def _concatenate_slices(self, code: _Code, sums: Sequence[int]) -> None:
        """The gradients of slices that tile a tensor are put side by side, not each padded with zeros and added."""
        leading: dict[Buffer, list[int]] = {}  # to each sum of padded slices: its slices, and the sums on the way
        for position in sums:
            _, terms, (total,), _ = code.at[position]
            if all(
                code.is_read_once(term) and (term in leading or _runs(code.maker(term).action, "slice_backward"))
                for term in terms
            ):
                earlier = [at for term in terms for at in (*leading.pop(term, ()), code.writers[term])]
                leading[total] = earlier
        for total, earlier in leading.items():
            pieces = [
                (one.action, one.reads[0]) for one in map(code.at.__getitem__, earlier) if isinstance(one.action, Call)
            ]
            pieces.sort(key=lambda piece: piece[0].step.attributes["start"])
            calls, gradients = zip(*pieces, strict=True)
            if calls not in self._concatenations:
                self._concatenations[calls] = _concatenation(calls)
            if call := self._concatenations[calls]:
                code.rewrite(code.writers[total], call, gradients)
                for position in earlier:
                    code.remove(position)

    def _adds(self, call: Call) -> Call:
        if call not in self._adding:
            self._adding[call] = replace(call, adds=True)
        return self._adding[call]

    def _add_in_kernel(self, code: _Code, position: int) -> None:
        """The kernel that makes a term adds it to the one before, if that is fresh memory which nothing else reads."""
        _, terms, total, _ = code.at[position]
        if len(terms) == 2 and all(_is_own_result(code, term) for term in terms):
            earlier, later = sorted(terms, key=code.writers.__getitem__)
            call, reads, _, _ = code.maker(later)
            if isinstance(call, Call) and not call.adds:
                code.remove(position)
                code.rewrite(code.writers[later], self._adds(call), (*reads, earlier), total)

    def _continue_sum(self, code: _Code, position: int) -> None:
        """The first kernel toward a weight's gradient starts from the sum of the earlier micro-batches."""
        action, (term,), _, _ = code.at[position]
        assert isinstance(action, Accumulate)
        while _is_own_result(code, term):
            call, reads, _, node = code.maker(term)
            assert isinstance(call, Call)
            if not call.adds:
                so_far = Buffer(term.sharding, term.dtype)
                code.preceding[code.writers[term]] = Instruction(RunningSum(action.tensor), (), (so_far,), node)
                code.rewrite(code.writers[term], self._adds(call), (*reads, so_far))
                return
            term = reads[-1]

    def _inline(self, code: _Code, position: int) -> None:
        """Has the readers of an elementwise result compute it themselves, if all of them can."""
        first, operands, (between,), _ = code.at[position]
        readers = code.readers[between]
        if not readers or not all(_is_formula(code.at[reader].action) for reader in readers):
            return
        readers = list(dict.fromkeys(readers))
        is_cheap = isinstance(first, Add) or (isinstance(first, Call) and first.routine.op in CHEAP_OPS)
        if len(readers) > 1 and not is_cheap:
            return
        if not (code.are_adjacent(position, max(readers)) or _can_stand_in(code, operands, between)):
            return
        rewritten = []
        for reader in readers:
            second, reads, _, _ = code.at[reader]
            assert isinstance(first, Add | Call) and isinstance(second, Add | Call)
            positions = tuple(at for at, buffer in enumerate(reads) if buffer is between)
            joined: Action | None
            if isinstance(first, Add) and isinstance(second, Add):
                joined = second if first == _SUM and len(positions) == 1 and len(operands) < 4 else None
            else:
                joined = self._chains.join(first, len(operands), second, positions, len(reads))
            if joined is None:
                return
            rewritten.append((reader, joined, [*operands, *(buffer for buffer in reads if buffer is not between)]))
        for one in rewritten:
            code.rewrite(*one)
        code.remove(position)


def _is_formula(action: Action) -> bool:
    return isinstance(action, Add) or (isinstance(action, Call) and action.step.kernel == "elementwise")


def _is_own_result(code: _Code, buffer: Buffer) -> bool:
    return code.is_read_once(buffer) and _runs(code.maker(buffer).action, *_ADDING_KERNELS)


def _can_stand_in(code: _Code, operands: Sequence[Buffer], result: Buffer) -> bool:
    """Whether holding the operands takes no more memory than holding the result. Stored weights are held anyway."""
    held = {one for one in operands if one.sharding.factors and not isinstance(code.maker(one).action, Weight)}
    return sum(one.dtype.itemsize for one in held) <= result.dtype.itemsize


def _concatenation(calls: Sequence[Call]) -> Call | None:
    """One call for these `slice_backward` calls, in the order of their starts, if the slices tile their axis."""
    first = calls[0]
    (whole,), axis = first.step.outputs, first.step.attributes["axis"]
    slots, sizes, parts = list(first.routine.slots), list(first.sharding.factors), []
    covered = 0
    for call in calls:
        (part,), (padded,), attributes = call.step.inputs, call.step.outputs, call.step.attributes
        factors = dict(zip(call.routine.slots[padded.slot].factors, slots[whole.slot].factors, strict=True))
        is_alike = tuple(tuple(map(factors.get, dim)) for dim in padded.dims) == whole.dims
        if not is_alike or (attributes["axis"], attributes["start"], attributes["step"]) != (axis, covered, 1):
            return None
        lengths = [call.sharding.factors[factor] for factor in part.dims[axis]]
        factors.update(zip(part.dims[axis], range(len(sizes), len(sizes) + len(lengths)), strict=True))
        parts += restated([part], call.routine, factors, slots)
        sizes, covered = sizes + lengths, covered + prod(lengths)
    if covered != prod(sizes[factor] for factor in whole.dims[axis]):
        return None
    splits = first.sharding.layout.splits
    sharding = Sharding(tuple(sizes), Layout(splits + ((),) * (len(sizes) - len(splits))), first.sharding.batch)
    step = Step("concatenate", tuple(parts), (whole,), {"axis": axis})
    return Call(replace(first.routine, slots=tuple(slots)), step, sharding)
