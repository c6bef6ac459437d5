"""The reduced model that all threads search, and the best plan and bound that they have found for it."""

from collections.abc import Callable
from math import inf
from threading import Lock

import numpy as np

from planner.solver.graph import Array
from planner.solver.incumbent import Record
from planner.solver.wide.arrays import network_of
from planner.solver.wide.model import Model

# Effort, in the unit of `Effort`
ARC_EFFORT = 1 << 7  # sending one message, apart from its table's entries
CALL_EFFORT = 1 << 17  # the Python around one pass


class Landscape:
    """`keep(choices)` gives a plan to the record and says whether it fits. `prove(bound)` gives it a bound."""

    def __init__(
        self, model: Model, record: Record, keep: Callable[[Array], bool], prove: Callable[[float], None]
    ) -> None:
        self.model, self.record, self._keep, self._prove = model, record, keep, prove
        self.ceiling = 2 * model.dearest + 1
        self.net = network_of(model, self.ceiling)
        self.nodes = np.arange(len(model.sizes))
        # What counts as a large excess at each time.
        largest = max(model.load_usage.max(initial=0), self.net.pair_usage.max(initial=0)) or 1.0
        self.yardstick = np.maximum(model.room, 1e-6 * largest)
        self.best: Array | None = None
        self.best_cost, self.bound = inf, 0.0
        source = np.repeat(self.nodes, np.diff(self.net.first_arc))
        once = source < self.net.target
        self._rows, self._columns, self._tables = source[once], self.net.target[once], self.net.table[once]
        self._widths = model.sizes[self._columns]
        self.pass_effort = model.work + ARC_EFFORT * len(source)
        self._lock = Lock()

    def cost(self, choices: Array) -> float:
        net = self.net
        return float(net.cost[net.first_label[:-1] + choices].sum() + net.pair_cost[self._entries(choices)].sum())

    def edge_usage(self, choices: Array) -> float:
        return float(self.net.pair_usage[self._entries(choices)].sum()) if len(self.net.pair_usage) else 0.0

    def excess(self, choices: Array) -> Array:
        return self.model.excess(choices, self.edge_usage(choices))

    def offer(self, choices: Array) -> None:
        cost = self.cost(choices)
        with self._lock:
            if cost < self.best_cost and self._keep(choices):
                self.best, self.best_cost = choices.copy(), cost

    def prove(self, bound: float) -> None:
        with self._lock:
            self.bound = max(self.bound, bound)
            self._prove(inf if bound > self.ceiling * 0.75 else bound)  # above every plan that is allowed

    def spend(self, passes: float) -> None:
        self.record.effort.left -= passes * self.pass_effort + CALL_EFFORT

    def _entries(self, choices: Array) -> Array:
        found: Array = self._tables + choices[self._rows] * self._widths + choices[self._columns]
        return found
