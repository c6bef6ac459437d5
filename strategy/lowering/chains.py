"""Joins two elementwise instructions into one formula, so that the value between them is never stored."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from strategy.graph import DType, is_float, widened
from strategy.program import Add, Call
from strategy.routine import LocalShape, Routine, Slot, Step, Value, identity

Formula = Callable[..., Any]

MAX_OPERANDS = 8  # of one formula; more would not fit a GPU thread's registers
MAX_LINKS = 8
CHEAP_OPS = ("add", "subtract", "multiply", "negative")  # which several readers may each compute again
_STEPWISE_OPS = ("floor", "floor_divide", "remainder", "sign")  # which would show a rounding that was left out


@cache
def scaled_sum(scale: float) -> Formula:
    def formula(m: Any, *terms: Any) -> Any:
        total = sum(terms[1:], terms[0])
        return total if scale == 1.0 else total * scale

    return formula


@dataclass(frozen=True, eq=False)
class Chain:
    """The first `count` operands are those of `inner`, whose value `outer` takes at `positions` among the rest."""

    outer: Formula
    inner: Formula
    count: int
    positions: tuple[int, ...]

    def __call__(self, m: Any, *values: Any) -> Any:
        between, others = self.inner(m, *values[: self.count]), list(values[self.count :])
        between = m.real(between[0] if isinstance(between, tuple) else between)
        for position in self.positions:
            others.insert(position, between)
        return self.outer(m, *others)


_composed = cache(Chain)  # so that each chain is one object, and back ends compile it once


def restated(values: Sequence[Value], source: Routine, factors: Mapping[int, int], slots: list[Slot]) -> list[Value]:
    """Values of another routine under new names for its factors. Each gets a new slot at the end of `slots`."""
    result = []
    for value in values:
        slots.append(Slot(tuple(factors[factor] for factor in source.slots[value.slot].factors), value.dtype))
        dims = tuple(tuple(factors[factor] for factor in dim) for dim in value.dims)
        result.append(Value(len(slots) - 1, dims, value.dtype))
    return result


class Chains:
    """Calls that look alike are one object, so each pair is worked out, and later priced, once."""

    def __init__(self) -> None:
        self._joined: dict[tuple[Call | Add | int | tuple[int, ...], ...], Call | None] = {}
        self._links: dict[Call, int] = {}

    def join(
        self, first: Call | Add, count: int, second: Call | Add, positions: tuple[int, ...], total: int
    ) -> Call | None:
        """One call for `first` on `count` operands, and `second`, which reads it at `positions` of its `total`.

        The call reads the operands of `first`, then the others of `second`. None if the two cannot be joined.
        """
        key = first, count, second, positions, total
        if key not in self._joined:
            if isinstance(first, Add) and isinstance(second, Call):
                first = _as_call(first, count, second, second.step.inputs[positions[0]])
            elif isinstance(second, Add) and isinstance(first, Call):
                second = _as_call(second, total, first, first.step.outputs[0])
            assert isinstance(first, Call) and isinstance(second, Call)
            links = self._links.get(first, 1) + self._links.get(second, 1)
            is_small = links <= MAX_LINKS and count + total - len(positions) <= MAX_OPERANDS
            self._joined[key] = call = _joined(first, second, positions) if is_small else None
            if call:
                self._links[call] = links
        return self._joined[key]


def _as_call(action: Add, count: int, neighbour: Call, like: Value) -> Call:
    attributes = {"formula": scaled_sum(action.scale), "dtypes": (like.dtype,), "shape": LocalShape(like.dims)}
    step = Step("elementwise", (like,) * count, (like,), attributes)
    return Call(replace(neighbour.routine, op="add"), step, neighbour.sharding)


def _arithmetic(step: Step) -> DType:
    floats = (widened(value.dtype) for value in step.inputs + step.outputs if is_float(value.dtype))
    return max(floats, key=lambda dtype: dtype.itemsize)


def _keeps_meaning(first: Call, second: Call) -> bool:
    """Whether all that changes is a rounding which the model did not ask for, and which no result jumps with."""
    between = first.step.outputs[0].dtype
    if not is_float(between) or not _arithmetic(first.step) == _arithmetic(second.step) == widened(between):
        return False
    is_cast = first.routine.op == "copy" or first.step.attributes["formula"] is identity
    jumps = second.routine.op in _STEPWISE_OPS or not all(is_float(value.dtype) for value in second.step.outputs)
    return between == widened(between) or not (is_cast or jumps)


def _joined(first: Call, second: Call, positions: tuple[int, ...]) -> Call | None:
    (made,), step = first.step.outputs, second.step
    read = step.inputs[positions[0]]
    stored = second.routine.slots[read.slot].factors
    is_alike = all(
        step.inputs[at].dims == step.outputs[0].dims and second.routine.slots[step.inputs[at].slot].factors == stored
        for at in positions
    )
    if not (
        is_alike and all(_broadcasts(value, made) for value in first.step.inputs) and _keeps_meaning(first, second)
    ):
        return None
    slots, operands = list(second.routine.slots), []
    factors = dict(zip(first.routine.slots[made.slot].factors, stored, strict=True))
    for value in restated(first.step.inputs, first.routine, factors, slots):
        own = set(slots[value.slot].factors)
        if any(own.intersection(dim) and not own.issuperset(dim) for dim in read.dims):
            return None  # it would broadcast along part of an axis
        operands.append(value._replace(dims=tuple(dim if own.issuperset(dim) else () for dim in read.dims)))
    formula = _composed(step.attributes["formula"], first.step.attributes["formula"], len(operands), positions)
    operands += [value for at, value in enumerate(step.inputs) if at not in positions]
    # A chain is named after a costly link if it has one, so that it is never taken for cheap.
    op = first.routine.op if second.routine.op in CHEAP_OPS else second.routine.op
    routine = replace(second.routine, op=op, slots=tuple(slots))
    step = Step(step.kernel, tuple(operands), step.outputs, {**step.attributes, "formula": formula})
    return Call(routine, step, second.sharding)


def _broadcasts(value: Value, result: Value) -> bool:
    """Whether the operand has the result's own factors, as it has unless the op regroups them."""
    return all(dim in ((), whole) for dim, whole in zip(value.dims, result.dims, strict=False))
