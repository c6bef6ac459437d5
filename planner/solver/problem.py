"""A cost graph as flat arrays: the form that the search works on."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from math import fsum, inf
from typing import NamedTuple, Self

import numpy as np

from mesh.errors import InputError
from planner.solver.graph import Array, Listing, Scope, is_whole


class Assignment(NamedTuple):
    choices: Array
    cost: float
    usage: float  # at its peak


def over_time(spans: Array, amounts: Array, times: int) -> Array:
    """At each time, the sum of the amounts whose spans hold it."""
    amounts = amounts * (spans[:, 0] < spans[:, 1])
    steps = np.bincount(spans[:, 0], amounts, times + 1) - np.bincount(spans[:, 1], amounts, times + 1)
    return steps[:-1].cumsum(dtype=float)


class Problem:
    """Term `i` prices the nodes `scopes[i]` by table `table_of[i]`. The tables lie end to end in `cost` and `usage`.

    If usage varies over time, `spans` has each node's first time and the one after its last, numbered from 0.
    """

    def __init__(
        self,
        sizes: tuple[int, ...],
        scopes: tuple[Scope, ...],
        table_of: tuple[int, ...],
        tables: Sequence[tuple[Array, Array | None]],
        spans: Array | None = None,
    ) -> None:
        self.sizes, self.scopes, self.table_of, self.spans = sizes, scopes, table_of, spans
        self.has_whole_costs = all(is_whole(cost) for cost, _ in tables)
        self.shapes = tuple([cost.shape for cost, _ in tables])
        self.starts = list(accumulate((cost.size for cost, _ in tables), initial=0))
        self.cost, self.usage = np.empty(self.starts[-1]), np.zeros(self.starts[-1])
        for (cost, usage), start in zip(tables, self.starts, strict=False):
            self.cost[start : start + cost.size] = cost.ravel()
            if usage is not None:
                self.usage[start : start + cost.size] = usage.ravel()
        # Every term is read as a matrix. One on a single node has that node at both ends, and rows of length zero.
        self.row_node = np.array([scope[0] for scope in scopes], np.intp)
        self.column_node = np.array([scope[-1] for scope in scopes], np.intp)
        self._row_length = np.array(sizes, np.intp)[self.column_node] * (self.row_node != self.column_node)
        self._term_start = np.array(self.starts)[list(table_of)]

    @classmethod
    def from_listing(cls, listing: Listing) -> Self:
        problem = cls(listing.sizes, listing.scopes, listing.table_of, listing.tables, _spans(listing))
        for valid, rule in (
            (problem.cost >= 0, "Costs must be zero or more; use inf to forbid a choice."),
            (np.isfinite(problem.usage), "Usage must be finite; forbid a choice through its cost."),
        ):
            if not valid.all():
                table = int(np.searchsorted(problem.starts, valid.argmin(), side="right")) - 1
                ends = " and ".join(repr(listing.keys[node]) for node in listing.scopes[listing.table_of.index(table)])
                raise InputError(f"The table of {ends} has a bad entry. {rule}")
        return problem

    def tables(self, entries: Array) -> list[Array]:
        """Cut an array whose first axis is laid out like `cost` into one view per table."""
        return [
            entries[start:stop].reshape(shape + entries.shape[1:])
            for shape, start, stop in zip(self.shapes, self.starts, self.starts[1:], strict=False)
        ]

    def priced(self, prices: Iterable[float]) -> Array:
        """Each entry as `cost + price * usage`, with a last axis of prices. Infinity counts usage alone."""
        columns = [
            self.cost + price * self.usage if price < inf else np.where(self.cost < inf, self.usage, inf)
            for price in prices
        ]
        return np.stack(columns, -1)

    def entries(self, choices: Array) -> Array:
        """Where each term's price under `choices` lies in `cost` and `usage`."""
        found: Array = self._term_start + choices[self.row_node] * self._row_length + choices[self.column_node]
        return found

    def evaluate(self, choices: Array) -> Assignment:
        """Exactly rounded sums, so that whether an assignment fits never depends on the order of addition."""
        entries = self.entries(choices)
        usages = self.usage[entries]
        if self.spans is not None:
            peak = over_time(self.spans, usages[: len(self.sizes)], max(self.spans.max(), 1)).max()
            usages = np.append(usages[np.flatnonzero(usages[len(self.sizes) :]) + len(self.sizes)], peak)
        return Assignment(choices, fsum(self.cost[entries].tolist()), fsum(usages.tolist()))

    def conditioned(self, fixed: Mapping[int, int]) -> "Problem":
        """Leave each `fixed` node one choice, and cut its edges."""
        costs, usages = self.tables(self.cost), self.tables(self.usage)
        slices: dict[tuple[int, tuple[int | None, ...]], int] = {}
        tables: list[tuple[Array, Array]] = []
        scopes, table_of = [], []
        for scope, table in zip(self.scopes, self.table_of, strict=True):
            held = tuple([fixed.get(node) for node in scope])
            scopes.append(tuple([node for node in scope if node not in fixed]) or scope[:1])
            table_of.append(slices.setdefault((table, held), len(slices)))
            if len(tables) < len(slices):
                index = tuple([slice(None) if choice is None else choice for choice in held])
                tables.append((np.atleast_1d(costs[table][index]), np.atleast_1d(usages[table][index])))
        sizes = tuple([1 if node in fixed else size for node, size in enumerate(self.sizes)])
        return Problem(sizes, tuple(scopes), tuple(table_of), tables)


def _spans(listing: Listing) -> Array | None:
    """Only the order of the times matters. A node without an interval spans them all."""
    if not listing.intervals:
        return None
    intervals = np.array(list(listing.intervals.values()))
    is_real = intervals[:, 0] < intervals[:, 1]
    times = np.unique(intervals[is_real])
    spans = np.tile([0, max(len(times) - 1, 1)], (len(listing.sizes), 1))
    spans[list(listing.intervals)] = np.searchsorted(times, intervals) * is_real[:, None]
    return spans


def restored(choices: Array, fixed: Mapping[int, int]) -> Array:
    """The choices of a conditioned problem, as choices of the whole."""
    whole = choices.copy()
    whole[list(fixed)] = list(fixed.values())
    return whole
