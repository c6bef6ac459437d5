"""Close the gap that prices leave: eliminate again, with a list of cost and usage pairs in every cell."""

from functools import lru_cache
from math import inf, prod
from typing import NamedTuple

import numpy as np

from planner.solver.circuit import Circuit, Gate
from planner.solver.contraction import Contraction
from planner.solver.graph import Array, Scope
from planner.solver.incumbent import ROUNDING, Incumbent

PRICE_SPREAD = (1.0, 0.5, 2.0)  # points are bounded at these multiples of the best price
FIRST_PAIRS, LAST_PAIRS, PAIRS_GROWTH = 1 << 12, 1 << 21, 8  # the most pairs in one join, pass by pass
MAX_WORK = 1 << 22  # pairs over all passes; a search with a deadline goes on until then
GATE_WORK = 256  # what a gate costs before its first pair
SHORT_LIST = 64  # not worth thinning

COST, USAGE, FLOOR = range(3)


class Points(NamedTuple):
    """Ways to choose the nodes below one value of the circuit.

    A point also stands for the points thinned away in its favour, which use no less and cost no less than its floor.
    """

    cell: Array
    sums: Array  # rows COST, USAGE and FLOOR
    bound: Array  # on any whole assignment that fits and contains the point, or one that it stands for
    origin: Array  # rows: the point taken from the left operand, the one from the right, and the eliminated choice

    def take(self, index: Array) -> "Points":
        return Points(self.cell[index], self.sums.take(index, 1), self.bound[index], self.origin.take(index, 1))


def close_gap(state: Incumbent, circuit: Circuit, price: float) -> None:
    """Make passes with ever longer lists, until the gap is within the tolerance or the effort is spent."""
    prices = price * np.array(PRICE_SPREAD)
    outside = circuit.outside(circuit.inside(state.problem.priced(prices)))
    rest = [table.reshape(-1, len(prices)).T for table in outside]
    max_pairs, error_share, work = FIRST_PAIRS, 1 / 4, 0
    while not state.finished and max_pairs <= LAST_PAIRS:
        attempt = _Pass(state, circuit, prices, rest, max_pairs, error_share)
        attempt.run()
        work += attempt.work
        if state.deadline == inf and work + PAIRS_GROWTH * attempt.crowded_work > MAX_WORK:
            break
        max_pairs, error_share = max_pairs * PAIRS_GROWTH, error_share / 3


class _Pass:
    def __init__(
        self, state: Incumbent, circuit: Circuit, prices: Array, rest: list[Array], max_pairs: int, error_share: float
    ) -> None:
        self.state, self.circuit, self.prices, self.rest = state, circuit, prices[:, None], rest
        self.max_pairs = max_pairs
        self.cutoff = state.cutoff * (1 + ROUNDING)
        self.error = error_share * state.tolerance * state.bound  # what thinning one value may lose over all its uses
        self.lost = state.cutoff  # the least bound of any point that was dropped
        self.work = self.crowded_work = 0
        self.points: list[Points] = []

    def run(self) -> None:
        state, problem = self.state, self.state.problem
        sums = np.stack([problem.cost, problem.usage, problem.cost])
        for value, (start, stop) in enumerate(zip(problem.starts, problem.starts[1:], strict=False)):
            bound = self._bound(sums[:, start:stop], self.rest[value])
            cell = np.flatnonzero(bound <= self.cutoff)
            self.points.append(Points(cell, sums.take(start + cell, 1), bound[cell], np.tile(cell, (3, 1))))
        self.points.append(Points(np.zeros(1, np.intp), np.zeros((3, 1)), np.zeros(1), np.zeros((3, 1), np.intp)))
        for value, gate in enumerate(self.circuit.gates, self.circuit.first_gate):
            if state.out_of_time:
                return
            self.points.append(self._join(value, gate))

        totals = self.points[-1].sums
        fitting = np.flatnonzero(totals[USAGE] <= state.limit + ROUNDING * abs(state.limit))
        state.prove(min(self.lost, float(totals[FLOOR, fitting].min(initial=inf))))
        cost, usage, _ = totals[:, fitting]
        cost = np.maximum(cost, cost.min(initial=inf) * (1 + ROUNDING))
        for point in fitting[np.lexsort((usage, cost))].tolist():
            if state.fits(state.offer(self._decode(point))):
                break

    def _bound(self, sums: Array, rest: Array) -> Array:
        bound: Array = np.maximum.reduce(rest + self.prices * (sums[USAGE] - self.state.limit)) + sums[FLOOR]
        return bound

    def _join(self, value: int, gate: Gate) -> Points:
        left, right = self.points[gate.left], self.points[gate.right]
        left_parts, right_parts = _cell_parts(gate.contract, gate.joint_shape)
        kept = [np.arange(len(left.cell)), np.arange(len(right.cell))]
        sides, error = [left, right], self.error
        while True:
            left, right = sides
            left_key, left_cell, left_choice = left_parts.take(left.cell, 1)
            right_key, right_cell, right_choice = right_parts.take(right.cell, 1)
            by_key = right_key.argsort(kind="stable")
            right_key = right_key[by_key]
            first = right_key.searchsorted(left_key)
            counts = right_key.searchsorted(left_key, "right") - first
            if (pairs := int(counts.sum())) <= self.max_pairs:
                break
            self.crowded_work += self.max_pairs * (error == self.error)
            error = max(2 * error, (self.cutoff - self.state.bound) / 64)
            for side, operand in enumerate((gate.left, gate.right)):
                if 2 * len(sides[side].cell) >= len(sides[1 - side].cell):
                    index, sides[side] = self._shrink(sides[side], error / self.circuit.uses[operand])
                    kept[side] = kept[side][index]
        self.work += GATE_WORK + pairs

        from_left = np.arange(len(counts)).repeat(counts)
        from_right = by_key[np.arange(pairs) + (first + counts - counts.cumsum())[from_left]]
        cell = left_cell[from_left] + right_cell[from_right]
        sums = left.sums.take(from_left, 1) + right.sums.take(from_right, 1)
        bound = self._bound(sums, self.rest[value].take(cell, 1))
        alive = np.flatnonzero(bound <= self.cutoff)
        from_left, from_right = from_left[alive], from_right[alive]
        origin = np.array([kept[0][from_left], kept[1][from_right], left_choice[from_left] + right_choice[from_right]])
        joined = Points(cell[alive], sums.take(alive, 1), bound[alive], origin)
        if len(alive) > SHORT_LIST:
            return self._thin(joined, self.error / self.circuit.uses[value])[1]
        return joined

    def _thin(self, points: Points, width: float) -> tuple[Array, Points]:
        """Keep, in each cell, the points that cost a step of `width` less than all that use no more."""
        cost, usage, floor = points.sums
        order = np.lexsort((cost, usage, points.cell))
        cell = points.cell[order]
        step = (cost[order] / max(width, ROUNDING * float(cost.max()), 1e-300)).astype(np.int64)
        # Each cell lies below the one before, so that a single running minimum serves them all.
        step[1:] -= (cell[1:] != cell[:-1]).cumsum() * (step.max() + 1)
        records = np.flatnonzero(np.append(True, step[1:] < np.minimum.accumulate(step)[:-1]))
        thinned = points.take(order[records])
        thinned.sums[FLOOR] = np.minimum.reduceat(floor[order], records)
        thinned.bound[:] = np.minimum.reduceat(points.bound[order], records)
        return order[records], thinned

    def _shrink(self, points: Points, width: float) -> tuple[Array, Points]:
        """Shorten a list by a quarter at least: by thinning, and then by giving up its least promising points."""
        target = len(points.cell) * 3 // 4
        index, points = self._thin(points, width)
        if len(index) <= target:
            return index, points
        ranked = points.bound.argsort(kind="stable")
        self.lost = min(self.lost, float(points.bound[ranked[target]]))
        return index[ranked[:target]], points.take(ranked[:target])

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


@lru_cache(maxsize=256)
def _cell_parts(contract: Contraction, joint_shape: Scope) -> tuple[Array, Array]:
    """For each cell of each operand: its key on the shared axes, and its parts of the result's cell and the choice."""
    size = dict(zip(contract.joint, joint_shape, strict=True))
    shared = [label for label in contract.left if label in contract.right]

    def parts(labels: Scope, counted: Scope) -> Array:
        table = np.zeros((3, *[size[label] for label in labels]), np.intp)
        for label, digit in zip(labels, np.indices(table.shape[1:], sparse=True), strict=True):
            for row, axes in enumerate((shared, contract.out, contract.dropped)):
                if label in axes and (row == 0 or label not in counted):
                    table[row] += digit * prod([size[later] for later in axes[axes.index(label) + 1 :]])
        return table.reshape(3, -1)

    return parts(contract.left, ()), parts(contract.right, contract.left)
