"""An elimination order with its repeated joins merged, and the passes over it at a batch of prices."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from planner.solver.contraction import Contraction, MinPlus, contraction, sparse_min_plus
from planner.solver.graph import Array, Scope
from planner.solver.order import Order, balanced_order, smallest_first_order

# A node with two neighbours or fewer is always eliminated exactly. These limit the entries of wider joins.
MAX_JOIN_ENTRIES = 1 << 22
MAX_WIDE_ENTRIES = 1 << 25
MINI_BUCKET_ENTRIES = 1 << 12
CHEAP_WIDE_ENTRIES = 1 << 18  # below this, a better order would not repay the time to find it


class Gate(NamedTuple):
    left: int
    right: int
    contract: Contraction
    joint_shape: Scope


class Circuit:
    """Values are numbered: first the distinct tables, then a single zero, then each gate's. The last is the total."""

    def __init__(self, order: Order, table_of: tuple[int, ...], shapes: tuple[Scope, ...]) -> None:
        self.order = order
        self.shapes = [*shapes, ()]
        self.first_gate = len(self.shapes)
        self.gates: list[Gate] = []
        self.value_of = value_of = [*table_of, len(shapes)]  # for each table of the order
        known: dict[tuple[int, int, Contraction], int] = {}
        for left, right, contract in order.joins:
            key = (value_of[left], value_of[right], contract)
            value = known.get(key)
            if value is None:
                value = known[key] = self._add_gate(*key)
            value_of.append(value)

    def _add_gate(self, left: int, right: int, contract: Contraction) -> int:
        size = dict(zip(contract.left + contract.right, self.shapes[left] + self.shapes[right], strict=True))
        joint_shape = tuple([size[label] for label in contract.joint])
        self.gates.append(Gate(left, right, contract, joint_shape))
        self.shapes.append(joint_shape[len(contract.dropped) :])
        return len(self.shapes) - 1

    @cached_property
    def work(self) -> int:
        """The additions in one pass at one price."""
        return sum(prod(gate.joint_shape) for gate in self.gates)

    @cached_property
    def wide_joins(self) -> list[int]:
        """The entries of each distinct join of more than three nodes."""
        return [prod(gate.joint_shape) for gate in self.gates if len(gate.joint_shape) > 3]

    def inside(self, tables: Sequence[Array]) -> list[Array]:
        """For each value and cell, the least sum of the terms below it."""
        values = [*tables, np.zeros(1, tables[0].dtype)]
        for left, right, contract, _ in self.gates:
            values.append(contract(values[left], values[right], sparse_min_plus))
        return values

    def total(self, tables: Sequence[Array], min_plus: MinPlus) -> Array:
        """The last value of `inside`. The others are freed after their last use, so that their memory is used again."""
        values = dict(enumerate([*tables, np.zeros(1, tables[0].dtype)]))
        for value, (left, right, contract, _) in enumerate(self.gates, self.first_gate):
            values[value] = contract(values[left], values[right], min_plus)
            for operand in {left, right}:
                if self._last_reader[operand] == value:
                    del values[operand]
        return values[len(self.shapes) - 1]

    @cached_property
    def _last_reader(self) -> dict[int, int]:
        return {operand: value for value, gate in enumerate(self.gates, self.first_gate) for operand in gate[:2]}

    def outside(self, inside: Sequence[Array]) -> list[Array]:
        """For each value and cell, the least sum of all other terms, wherever in the order the value is used."""
        outside: list[Any] = [None] * len(inside)
        outside[-1] = np.zeros_like(inside[-1])
        for value, (left, right, contract, _) in reversed(list(enumerate(self.gates, self.first_gate))):
            for target, other, labels, other_labels in (
                (left, right, contract.left, contract.right),
                (right, left, contract.right, contract.left),
            ):
                rest = contraction(contract.out, other_labels, labels)(outside[value], inside[other], sparse_min_plus)
                if rest.shape[:-1] != self.shapes[target]:
                    rest = np.broadcast_to(rest, self.shapes[target] + rest.shape[-1:])
                outside[target] = rest if outside[target] is None else np.minimum(outside[target], rest)
        return outside

    def decode(self, inside: Sequence[Array], price: int) -> Array:
        """The best choices at one price of the batch, in an exact circuit."""
        choices = [0] * len(self.order.buckets)
        decided: dict[tuple[int, Any], int] = {}
        for node, table, context in self._decisions:
            key = (self.value_of[table], context(choices))
            choice = decided.get(key)
            if choice is None:
                choice = decided[key] = int(self._costs_of_choices(inside, price, table, choices).argmin())
            choices[node] = choice
        return np.array(choices)

    def _costs_of_choices(self, inside: Sequence[Array], price: int, table: int, choices: list[int]) -> Array:
        left, right, contract, _ = self.gates[self.value_of[table] - self.first_gate]
        cell: list[Any] = [slice(None), *[choices[node] for node in self.order.scopes[table]]]
        costs: Array = inside[right][*[cell[label] for label in contract.right], price]
        return costs + inside[left][*[cell[label] for label in contract.left], price] if contract.left else costs

    @cached_property
    def _decisions(self) -> list[tuple[int, int, Any]]:
        """Buckets from last to first. Two whose tables are one value make the same choice in the same context."""
        return [
            (node, table, itemgetter(*self.order.scopes[table] or (node,)))
            for node, (table,) in reversed(self.order.buckets)
        ]


@lru_cache(maxsize=64)
def exact_circuit(
    sizes: tuple[int, ...],
    scopes: tuple[Scope, ...],
    table_of: tuple[int, ...],
    shapes: tuple[Scope, ...],
    balanced: bool,
) -> Circuit | None:
    """None if the graph is wide: no order that was tried keeps within the limits of size."""
    circuits = []
    if balanced and (order := balanced_order(scopes, len(sizes))):
        circuits.append(Circuit(order, table_of, shapes))
        if sum(circuits[0].wide_joins) <= CHEAP_WIDE_ENTRIES:
            return circuits[0]
    if order := smallest_first_order(scopes, sizes, None):
        circuits.append(Circuit(order, table_of, shapes))
    for circuit in sorted(circuits, key=lambda circuit: circuit.work):
        if max(circuit.wide_joins, default=0) <= MAX_JOIN_ENTRIES and sum(circuit.wide_joins) <= MAX_WIDE_ENTRIES:
            return circuit
    return None


@lru_cache(maxsize=64)
def bounding_circuit(
    sizes: tuple[int, ...], scopes: tuple[Scope, ...], table_of: tuple[int, ...], shapes: tuple[Scope, ...]
) -> Circuit:
    """An exact circuit if there is one, and otherwise one of mini-buckets, whose total is a lower bound."""
    if circuit := exact_circuit(sizes, scopes, table_of, shapes, False):
        return circuit
    order = smallest_first_order(scopes, sizes, MINI_BUCKET_ENTRIES)
    assert order is not None
    return Circuit(order, table_of, shapes)
