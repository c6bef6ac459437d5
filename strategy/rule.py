"""An op's factor rule, and the layouts that follow from giving each mesh axis to a factor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, lru_cache
from typing import NamedTuple

from strategy.graph import Dims, Graph, Node, Shape, is_float
from strategy.layout import Axes, Layout
from strategy.ops.base import Label, Signature

# A choice holds one entry for each mesh axis: the index of the factor that the axis splits, an index past the factors
# for one of the rule's `joint` pairs, or one of these.
Choice = tuple[int, ...]
UNUSED = -1  # every rank on the axis does the same work
DEFERRED = -2  # as UNUSED, but partial gradients pass through and are added up later
PASSING = -3  # PASSING - i: partial sums pass through the op's i-th group of linear inputs


class Kind(Enum):
    FREE = "free"
    REDUCED = "reduced"
    EXCHANGED = "exchanged"
    WHOLE = "whole"


class Port(NamedTuple):
    """Where an op meets a tensor: the layout of the value, and the layout of its gradient."""

    value: Layout
    gradient: Layout


@dataclass(frozen=True)
class Rule:
    """`inputs` and `output` give the rule's factor at each position of each tensor."""

    sizes: Shape
    kinds: tuple[Kind, ...]
    inputs: tuple[tuple[int, ...], ...]
    output: tuple[int, ...]
    linear: tuple[tuple[int, ...], ...] = ()
    joint: tuple[tuple[int, int], ...] = ()  # pairs of factors that one axis can split together, by an exchange

    @staticmethod
    def identity(factors: Shape) -> Rule:
        """The rule of a place where a tensor rests between ops."""
        positions = tuple(range(len(factors)))
        return Rule(factors, (Kind.FREE,) * len(factors), (positions,), positions)

    @cached_property
    def splittable(self) -> tuple[int, ...]:
        return tuple(factor for factor, kind in enumerate(self.kinds) if kind is not Kind.WHOLE)

    @property
    def entries(self) -> tuple[int, ...]:
        """Everything that one mesh axis can be given to."""
        pairs = range(len(self.sizes), len(self.sizes) + len(self.joint))
        return (*self.splittable, *pairs, UNUSED, DEFERRED, *(PASSING - group for group in range(len(self.linear))))

    def split_by(self, entry: int) -> tuple[int, ...]:
        """The factors that an axis with this entry splits."""
        if entry < 0:
            return ()
        return (entry,) if entry < len(self.sizes) else self.joint[entry - len(self.sizes)]

    def kind(self, entry: int) -> Kind | None:
        if entry < 0:
            return None
        return self.kinds[entry] if entry < len(self.sizes) else Kind.EXCHANGED

    def exchange_axes(self, choice: Choice) -> Axes:
        """The axes along which the op's own collectives run."""
        return tuple(axis for axis, entry in enumerate(choice) if self.kind(entry) is Kind.EXCHANGED)

    def layout(self, factors: Sequence[int], choice: Choice) -> Layout:
        split = [self.split_by(entry) for entry in choice]
        return Layout(tuple(tuple(axis for axis, cut in enumerate(split) if one in cut) for one in factors))

    def input_port(self, operand: int, choice: Choice) -> Port:
        factors = self.inputs[operand]
        value, gradient = [], []
        for axis, entry in enumerate(choice):
            if entry <= PASSING and operand in self.linear[PASSING - entry]:
                value.append(axis)
            elif entry != UNUSED and set(self.split_by(entry)).isdisjoint(factors):
                gradient.append(axis)
        splits = self.layout(factors, choice).splits
        return Port(Layout(splits, tuple(value)), Layout(splits, tuple(gradient)))

    def output_port(self, choice: Choice) -> Port:
        value = tuple(axis for axis, entry in enumerate(choice) if entry <= PASSING or self.kind(entry) is Kind.REDUCED)
        gradient = tuple(axis for axis, entry in enumerate(choice) if entry == DEFERRED)
        splits = self.layout(self.output, choice).splits
        return Port(Layout(splits, value), Layout(splits, gradient))


def effective(choice: Choice, mesh_shape: Shape) -> Choice:
    """The choice with the axes of one device left unused, so that they cause no collective."""
    return tuple(entry if size > 1 else UNUSED for entry, size in zip(choice, mesh_shape, strict=True))


@lru_cache(maxsize=2**14)
def resting_port(choice: Choice, factors: int) -> Port:
    """The port of `Rule.identity` under a choice."""
    return Rule.identity((0,) * factors).output_port(choice)


def factor_rule(graph: Graph, node: Node, signature: Signature) -> tuple[Rule, tuple[Dims, ...]]:
    """The node's rule, and the dimensions of its inputs and output as products of the rule's factors."""
    numbers: dict[tuple[Label, int], int] = {}
    sizes: list[int] = []
    kinds: list[Kind] = []
    terms = [
        *((operand.tensor, operand.axes) for operand in node.inputs),
        (node.output, graph.tensors[node.output].axes),
    ]
    stored, viewed = [], []
    for (tensor, axes), labels in zip(terms, [*signature.inputs, signature.output], strict=True):
        factors = graph.tensors[tensor].factors
        at: dict[int, int] = {}
        for label, positions in zip(labels, axes, strict=True):
            for depth, position in enumerate(positions):
                at[position] = numbers.setdefault((label, depth), len(numbers))
                if at[position] == len(sizes):
                    sizes.append(factors[position])
                    kinds.append(_kind(signature, label, depth))
                elif sizes[at[position]] != factors[position]:
                    raise ValueError(f"the operands of {node.name} disagree on the factors of a dimension")
        stored.append(tuple(at[position] for position in range(len(factors))))
        viewed.append(tuple(tuple(at[position] for position in positions) for positions in axes))
    floats = [is_float(graph.tensors[tensor].dtype) for tensor, _ in terms]
    linear = tuple(tuple(group) for group in signature.linear if all(floats[term] for term in (*group, -1)))
    joint = tuple(
        (factor, numbers[second, 0])
        for first, second in signature.joint
        for (label, _), factor in numbers.items()
        if label == first and (second, 0) in numbers
    )
    return Rule(tuple(sizes), tuple(kinds), tuple(stored[:-1]), stored[-1], linear, joint), tuple(viewed)


def _kind(signature: Signature, label: Label, depth: int) -> Kind:
    if label in list(signature.whole) or (depth and label in list(signature.contiguous)):
        return Kind.WHOLE
    if label in list(signature.exchanged):
        return Kind.EXCHANGED
    return Kind.FREE if label in list(signature.output) else Kind.REDUCED
