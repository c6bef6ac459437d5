"""A cost graph in the form that reductions rewrite. A label is one choice of one node; labels lie end to end."""

from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Self

import numpy as np

from planner.solver.graph import Array
from planner.solver.problem import Problem, over_time

COST, USAGE = 0, 1  # the channels of a table. The second is usage at all times, and is left out if there is none.


def starts_of(lengths: Array) -> Array:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def runs(starts: Array, lengths: Array) -> Array:
    """The ranges `starts[i]` to `starts[i] + lengths[i]`, end to end."""
    offsets = starts_of(lengths)
    found: Array = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
    return found


def least(values: Array, starts: Array) -> Array:
    """The minimum of each run of `values`. No run is empty."""
    return np.minimum.reduceat(values, starts[:-1])


@dataclass(frozen=True)
class Model:
    """A load is usage over a span of time. A node has several once others are merged into it."""

    sizes: Array  # [node]
    unary: Array  # [label, channel]
    ends: Array  # [edge, 2]
    table_of: Array  # [edge]
    tables: list[Array]  # each [row, column, channel]
    load_node: Array  # [load]
    load_span: Array  # [load, 2]: the first time, and the one after the last
    load_usage: Array  # for each load in turn, one entry for each label of its node
    room: Array  # [time]: what the loads and the usage at all times may add up to

    @classmethod
    def of(cls, problem: Problem, cost: Array, limit: float) -> Self:
        """`cost` stands in for the problem's own."""
        sizes, table_of, nodes = np.array(problem.sizes), np.array(problem.table_of), len(problem.sizes)
        labels = runs(np.array(problem.starts)[table_of[:nodes]], sizes)
        edge_tables, table_of = np.unique(table_of[nodes:], return_inverse=True)
        entries, usages = cost[:, None], problem.tables(problem.usage)
        if limit < inf and any(usages[table].any() for table in edge_tables):
            entries = np.stack([cost, problem.usage], -1)
        unary, tables = np.zeros((len(labels), entries.shape[1])), problem.tables(entries)
        unary[:, COST] = cost[labels]
        ends = np.stack([problem.row_node[nodes:], problem.column_node[nodes:]], 1)
        spans = np.tile([0, 1], (nodes, 1)) if problem.spans is None else problem.spans
        usage = problem.usage[labels]
        if problem.usage.min() >= 0:
            usage = np.minimum(usage, 2 * abs(limit) + 1)  # or a huge entry would round off the sums that it is in
        room = np.full(max(spans.max(), 1), limit)
        return cls(
            sizes, unary, ends, table_of, [tables[at] for at in edge_tables], np.arange(nodes), spans, usage, room
        )

    @cached_property
    def starts(self) -> Array:
        return starts_of(self.sizes)

    @cached_property
    def load_sizes(self) -> Array:
        found: Array = self.sizes[self.load_node]
        return found

    @cached_property
    def load_starts(self) -> Array:
        return starts_of(self.load_sizes)

    @cached_property
    def load_labels(self) -> Array:
        """The label of each entry of `load_usage`."""
        return runs(self.starts[self.load_node], self.load_sizes)

    @cached_property
    def work(self) -> int:
        """The entries that one pass over the graph reads."""
        return int(self.sizes[self.ends].prod(1).sum()) + len(self.unary) + len(self.load_usage)

    @property
    def has_lasting_usage(self) -> bool:
        return bool(self.unary.shape[1] > USAGE)

    @cached_property
    def dearest(self) -> float:
        """No plan without a forbidden entry costs more."""

        def finite(table: Array) -> Array:
            return np.where(table[..., COST] < inf, table[..., COST], 0)

        edges = np.array([finite(table).max() for table in self.tables])[self.table_of]
        return float(edges.sum() - least(-finite(self.unary), self.starts).sum())

    def edge_usage(self, pick: np.ufunc) -> float:
        """The sum over the edges of the usage that `pick` prefers."""
        if not self.has_lasting_usage:
            return 0.0
        return float(np.array([pick.reduce(table[..., USAGE], None) for table in self.tables])[self.table_of].sum())

    def leanest(self) -> Array:
        """Each node's smallest choice, and the cheapest of several, whatever its edges cost."""
        usage = np.bincount(self.load_labels, self.load_usage, len(self.unary))
        order = np.lexsort((self.unary[:, COST], usage, np.repeat(np.arange(len(self.sizes)), self.sizes)))
        choices: Array = order[self.starts[:-1]] - self.starts[:-1]
        return choices

    def excess(self, choices: Array, edge_usage: float) -> Array:
        """At each time, how far the usage is above the room."""
        usages = self.load_usage[self.load_starts[:-1] + choices[self.load_node]]
        found: Array = over_time(self.load_span, usages, len(self.room)) + edge_usage - self.room
        return found
