"""Close the gap that prices leave: eliminate again, with a list of cost and usage pairs in every cell."""

from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from math import inf, prod
from typing import NamedTuple

import numpy as np

from planner.solver.circuit import Gate
from planner.solver.contraction import Contraction
from planner.solver.graph import Array, Scope
from planner.solver.incumbent import GATE_EFFORT, ROUNDING, Incumbent
from planner.solver.sweep import Bracket, blend

PRICE_SPREAD = (0.0, 1.0, 0.7, 1.4, inf)  # multiples of the best price
BEST = 1  # the best price's place in the spread
FIRST_BINS, LAST_BINS, BINS_GROWTH = 16, 1 << 14, 2  # how finely a list keeps usages apart, pass by pass
PAIRS_PER_BIN = 1 << 9  # limits the pairs in one join
MAX_PAIRS = 1 << 20
JOIN_EFFORT, PAIR_EFFORT = 10 * GATE_EFFORT, 128

COST, USAGE, FLOORS = 0, 1, slice(2, None)


class Points(NamedTuple):
    """Ways to choose the nodes below one value of the circuit.

    A point is one way, and stands for all that were merged into it. Its floors are the least priced cost among those
    at each price of the spread. Floors add up as costs do, so the bound stays valid however coarse the merging.
    """

    cell: Array
    sums: Array  # rows COST, USAGE and FLOORS
    origin: Array  # rows: the point taken from the left operand, the one from the right, and the eliminated choice

    def take(self, index: Array) -> "Points":
        return Points(self.cell[index], self.sums.take(index, 1), self.origin.take(index, 1))


def close_gap(state: Incumbent, bracket: Bracket) -> None:
    """Make passes with ever longer lists, until the gap is within the tolerance or the effort is spent."""
    problem, circuit = state.problem, state.circuit
    prices = np.array([multiple * bracket.price if multiple < inf else inf for multiple in PRICE_SPREAD])
    priced = problem.priced(prices)
    # Entries that the best price rules out are forbidden, which makes the pass at all prices cheaper and sharper.
    outside = circuit.outside(state.inside(priced[:, BEST, None]))
    marginals = priced[:, BEST] + np.concatenate(outside[: len(problem.shapes)], None)
    priced[marginals > _ceilings(state, prices)[BEST]] = inf
    outside = circuit.outside(circuit.inside(problem.tables(priced)))
    state.effort.left -= 5 * state.pass_effort(1)  # an outside pass is two of work; forbidden entries are nearly free
    rest = [np.broadcast_to(table, (*table.shape[:-1], len(prices))).reshape(-1, len(prices)).T for table in outside]
    entries = np.vstack([problem.cost, problem.usage, priced.T])

    bins = FIRST_BINS
    while not state.finished and bins <= LAST_BINS:
        _Pass(state, prices, rest, bins).run(entries)
        if not state.finished and state.best:
            state.offer(blend(state, bracket.cheap, state.best))
        bins *= BINS_GROWTH


def _ceilings(state: Incumbent, prices: Array) -> Array:
    """At each price, the most that an assignment may come to if it fits and beats the cutoff."""
    ceilings = np.append(state.cutoff + prices[:-1] * state.limit, state.limit)
    widened: Array = (ceilings + ROUNDING * np.abs(ceilings))[:, None]
    return widened


class _Pass:
    def __init__(self, state: Incumbent, prices: Array, rest: list[Array], bins: int) -> None:
        self.state, self.circuit, self.prices, self.rest, self.bins = state, state.circuit, prices, rest, bins
        self.max_pairs = min(bins * PAIRS_PER_BIN, MAX_PAIRS)
        self.ceilings = _ceilings(state, prices)
        self.lost = state.cutoff  # the least bound of any point that was dropped
        self.points: list[Points] = []

    def run(self, entries: Array) -> None:
        state, starts = self.state, self.state.problem.starts
        for value, (start, stop) in enumerate(pairwise(starts)):
            cell = self._alive(entries[:, start:stop], self.rest[value])
            self.points.append(Points(cell, entries.take(start + cell, 1), cell[None]))
        self.points.append(Points(np.zeros(1, np.intp), np.zeros((len(entries), 1)), np.zeros((1, 1), np.intp)))
        for value, gate in enumerate(self.circuit.gates, self.circuit.first_gate):
            if state.effort.spent:
                return
            self.points.append(self._join(value, gate))

        total = self.points[-1]
        state.prove(min(self.lost, float(self._bounds(total, -1).min(initial=inf))))
        cost, usage = total.sums[COST], total.sums[USAGE]
        fitting = np.flatnonzero(usage <= self.ceilings[-1])
        cheapest = np.maximum(cost[fitting], cost[fitting].min(initial=inf) * (1 + ROUNDING))
        for point in fitting[np.lexsort((usage[fitting], cheapest))].tolist():
            if state.fits(state.offer(self._decode(point))):
                break
        if not state.finished and state.best and (over := np.flatnonzero(usage > state.limit)).size:
            point = over[(cost + self.prices[BEST] * usage)[over].argmin()]
            state.offer(blend(state, state.offer(self._decode(point)), state.best))

    def _alive(self, sums: Array, rest: Array) -> Array:
        return np.flatnonzero(np.logical_and.reduce(sums[FLOORS] + rest <= self.ceilings))

    def _bounds(self, points: Points, value: int) -> Array:
        """The least cost of any assignment that fits and contains a way for which the point stands."""
        totals = points.sums[FLOORS] + self.rest[value].take(points.cell, 1)
        bounds: Array = (totals[:-1] - self.prices[:-1, None] * self.state.limit).max(0)
        return bounds

    def _join(self, value: int, gate: Gate) -> Points:
        split_left, split_right = _cell_splitters(gate.contract, gate.joint_shape)
        operands, bins = (gate.left, gate.right), self.bins
        sides = [self.points[operand] for operand in operands]
        kept = [np.arange(len(side.cell)) for side in sides]
        while True:
            left, right = sides
            left_key, left_cell, left_choice = split_left(left.cell)
            right_key, right_cell, right_choice = split_right(right.cell)
            by_key = right_key.argsort(kind="stable")
            right_key = right_key[by_key]
            first = right_key.searchsorted(left_key)
            counts = right_key.searchsorted(left_key, "right") - first
            if (pairs := int(counts.sum())) <= self.max_pairs:
                break
            bins = bins * 2 // 3
            for side, operand in enumerate(operands):
                index, sides[side] = self._merge(sides[side], bins) if bins else self._drop_worst(sides[side], operand)
                kept[side] = kept[side][index]
        self.state.effort.left -= JOIN_EFFORT + PAIR_EFFORT * pairs

        from_left = np.arange(len(counts)).repeat(counts)
        from_right = by_key[np.arange(pairs) + (first + counts - counts.cumsum())[from_left]]
        cell = left_cell[from_left] + right_cell[from_right]
        sums = left.sums.take(from_left, 1) + right.sums.take(from_right, 1)
        alive = self._alive(sums, self.rest[value].take(cell, 1))
        from_left, from_right = from_left[alive], from_right[alive]
        origin = np.array([kept[0][from_left], kept[1][from_right], left_choice[from_left] + right_choice[from_right]])
        joined = Points(cell[alive], sums.take(alive, 1), origin)
        grew = len(alive) > max(self.bins, len(left.cell), len(right.cell))
        return self._merge(joined, self.bins)[1] if grew and value < len(self.rest) - 1 else joined

    def _merge(self, points: Points, bins: int) -> tuple[Array, Points]:
        """In each cell, merge the points of each bin of usage into its best, and those into any smaller and cheaper."""
        cost, usage = points.sums[COST], points.sums[USAGE]
        above_least = usage - usage.min()
        key = points.cell * (bins + 1) + (above_least * (bins / (above_least.max() or 1))).astype(np.intp)
        order = key.argsort(kind="stable")
        key = key[order]
        is_first = np.append(True, key[1:] != key[:-1])
        starts = is_first.nonzero()[0]
        priced = (cost + self.prices[BEST] * usage)[order]
        is_least = priced == np.minimum.reduceat(priced, starts)[is_first.cumsum() - 1]
        least = is_least.nonzero()[0]
        index = order[least[least.searchsorted(starts)]]
        # Each cell is put below the one before, so that a single running minimum serves them all.
        lowered = cost[index] - points.cell[index] * (2 * cost.max() or 1)
        unbeaten = np.append(True, lowered[1:] < np.minimum.accumulate(lowered)[:-1])
        merged = points.take(index[unbeaten])
        merged.sums[FLOORS] = np.minimum.reduceat(points.sums[FLOORS].take(order, 1), starts[unbeaten], 1)
        return index[unbeaten], merged

    def _drop_worst(self, points: Points, value: int) -> tuple[Array, Points]:
        bounds = self._bounds(points, value)
        ranked, count = bounds.argsort(kind="stable"), max(1, len(bounds) * 3 // 4)
        self.lost = min(self.lost, float(bounds[ranked[count:]].min(initial=inf)))
        return ranked[:count], points.take(ranked[:count])

    def _decode(self, point: int) -> Array:
        order, value_of = self.circuit.order, self.circuit.value_of
        picked, eliminated = [0] * len(value_of), [0] * len(value_of)
        picked[-1] = point
        for table, (left, right, _) in zip(range(len(value_of) - 1, -1, -1), reversed(order.joins), strict=False):
            origin = self.points[value_of[table]].origin[:, picked[table]]
            picked[left], picked[right], eliminated[table] = origin.tolist()
        choices = np.empty(len(order.buckets), np.intp)
        for node, (table,) in order.buckets:
            choices[node] = eliminated[table]
        return choices


@lru_cache(maxsize=1024)
def _cell_splitters(contract: Contraction, joint_shape: Scope) -> list[Callable[[Array], Array]]:
    """For each operand, a map from cells to three rows of flat indices.

    The first is a key on the shared axes. The others, added over both operands, are the result's cell and the choice.
    """
    size = dict(zip(contract.joint, joint_shape, strict=True))
    shared = tuple([label for label in contract.left if label in contract.right])

    def strides(labels: Scope, axes: Scope, skip: Scope = ()) -> list[int]:
        stride = {label: prod([size[later] for later in axes[at + 1 :]]) for at, label in enumerate(axes)}
        return [0 if label in skip else stride.get(label, 0) for label in labels]

    def splitter(labels: Scope, counted: Scope) -> Callable[[Array], Array]:
        own, sizes = np.array([strides(labels, labels), [size[label] for label in labels]], np.intp)[:, :, None]
        parts = [
            strides(labels, shared),
            *(strides(labels, axes, counted) for axes in (contract.out, contract.dropped)),
        ]
        weights = np.array(parts, np.intp)
        return lambda cell: weights @ (cell // own % sizes)

    return [splitter(contract.left, ()), splitter(contract.right, shared)]
