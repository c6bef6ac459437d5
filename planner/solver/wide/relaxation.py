"""Replace the limit by a price at each time, and raise the bound by turns of messages and prices."""

from math import inf

import numpy as np

from planner.solver.graph import Array
from planner.solver.wide.landscape import Landscape
from planner.solver.wide.messages import piece_of, price_labels, set_prices, solve_piece

FIRST_ROUNDS = 5  # of messages without prices, which show the scale of the costs
FIRST_WORTH = 0.01  # of all the room at the first prices, as a share of that scale
FLOOR = 1e-3  # of a first price, and less as the pace slows. A price that sank lower would be slow to return.
HALF_LIFE = 30  # turns after which prices move half as fast
PATIENCE = 8  # turns in a row that a time may overflow before its price rises ever faster
MARGIN = 1e-9  # taken off a bound, for rounding in the messages


class Relaxation:
    def __init__(self, land: Landscape, order: Array) -> None:
        self._land, self._order, self._turns = land, order, 0
        net, times = land.net, len(land.model.room)
        self.piece = piece_of(net, np.zeros_like(land.nodes), np.zeros(net.inbox[-1]))
        self.piece.rank[order] = land.nodes
        self.prices = np.zeros(times)
        self.bound = -inf
        for _ in range(FIRST_ROUNDS):
            if not land.record.finished:
                self._solve()
        positive = (costs.min(initial=land.ceiling, where=costs > 0) for costs in (net.cost, net.pair_cost))
        self.scale = self.bound if self.bound > 0 else min(positive)
        self.prices = FIRST_WORTH * self.scale / max(times, 1) / land.yardstick
        self._floor, self._streak = FLOOR * self.prices, np.zeros(times)

    def turn(self) -> None:
        """Solve at the present prices, and multiply each price by how far its time overflows."""
        land = self._land
        self._solve()
        excess = land.excess(self.piece.choices)
        if not (excess > 0).any():
            land.offer(self.piece.choices)
        self._streak = (self._streak + 1) * (excess > 0)
        pace = 1 / (1 + self._turns / HALF_LIFE)
        rise = pace * np.clip(excess / land.yardstick, -1, 1)
        rise += np.clip(self._streak / PATIENCE - 1, 0, 10) / 50 * (excess == excess.max(initial=-inf))
        self.prices = np.clip(self.prices * np.exp(rise), pace**3 * self._floor, 1e6 * land.ceiling / land.yardstick)
        self._turns += 1

    def _solve(self) -> None:
        land, net = self._land, self._land.net
        price_labels(net, self.piece, self._order, set_prices(net, self.piece, self.prices))
        least = solve_piece(net, self.piece, self._order, 1)
        land.spend(2)
        worth = float((self.prices * land.model.room).sum())
        self.bound = max(self.bound, least - worth - MARGIN * (abs(least) + abs(worth)))
        land.prove(self.bound)
