"""The cost graph: nodes that each take one choice, with tables that price choices and pairs of choices."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from itertools import accumulate
from math import fsum
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
from numpy.typing import ArrayLike, NDArray

from mesh.errors import InputError

Array = NDArray[Any]
Scope = tuple[int, ...]

AVOIDED = 1e18  # an integer cost this high marks an entry to do without, if any plan can


class Listing(NamedTuple):
    """A graph with its nodes numbered. Term `i` prices the nodes `scopes[i]` by the table `tables[table_of[i]]`."""

    keys: list[Hashable]
    sizes: tuple[int, ...]
    scopes: tuple[Scope, ...]
    table_of: tuple[int, ...]
    tables: list[tuple[Array, Array | None]]  # (cost, usage), each pair of array objects once
    intervals: dict[int, tuple[int, int]]  # of the nodes whose usage is not at all times


class CostGraph:
    """Nodes and edges of `graph` carry `cost` and `usage`; an edge's `ends` names the nodes of its rows and columns.

    Tables are kept by reference and never changed. Pass equal tables as one object, and they are worked on once.
    Tables of integers add up exactly, however large the sum.
    """

    def __init__(self) -> None:
        self.graph: nx.Graph[Any] = nx.Graph()
        self.intervals: dict[Hashable, tuple[int, int]] = {}
        # Sums, transposes and diagonals of shared tables stay shared. An entry holds its operands, to keep their ids.
        self._derived: dict[tuple[Any, ...], tuple[Array, ...]] = {}

    def add_node(
        self, key: Hashable, cost: ArrayLike, usage: ArrayLike | None = None, interval: tuple[int, int] | None = None
    ) -> None:
        """Price each choice of `key`, on top of what it costs already.

        With an `interval` (lo, hi), all of the node's usage counts only at the times lo <= t < hi.
        """
        cost, usage = np.asarray(cost), None if usage is None else np.asarray(usage)
        if interval is not None:
            lo, hi = interval
            if self.intervals.setdefault(key, (lo, hi)) != (lo, hi):
                raise InputError(f"Node {key!r} has the interval {self.intervals[key]}. Give it only one.")
        if key in self.graph and (held := self.graph.nodes[key]):
            self._add_to(held, cost, usage, (key,))
        else:
            self.graph.add_node(key, cost=cost, usage=usage)

    def add_edge(self, u: Hashable, v: Hashable, cost: ArrayLike, usage: ArrayLike | None = None) -> None:
        """Price each pair of a choice of `u` (rows) and a choice of `v` (columns), on top of what it costs already."""
        cost, usage = np.asarray(cost), None if usage is None else np.asarray(usage)
        if cost.ndim < 2 or (u == v and cost.shape[0] != cost.shape[1]):
            raise InputError(f"The cost of {_name((u, v))} has shape {cost.shape}. Give one entry per pair of choices.")
        if u == v:
            self.add_node(u, self._view("ii...->i...", cost), None if usage is None else self._view("ii->i", usage))
        elif (held := self.graph.get_edge_data(u, v)) is None:
            self.graph.add_edge(u, v, cost=cost, usage=usage, ends=(u, v))
        elif held["ends"][0] == u:
            self._add_to(held, cost, usage, (u, v))
        else:
            self.add_edge(v, u, self._view("ij...->ji...", cost), None if usage is None else self._view("ji", usage))

    def evaluate(self, choices: Mapping[Any, int]) -> tuple[float, float]:
        """The total cost and the peak usage of one choice per node. Sums of integers are exact integers."""
        for key, data in self.graph.nodes(data=True):
            if not 0 <= choices.get(key, -1) < _size(key, data):
                raise InputError(f"Give {_name((key,))} a choice from 0 to {_size(key, data) - 1}.")
        cells: list[Any] = [(data, choices[key], self.intervals.get(key)) for key, data in self.graph.nodes(data=True)]
        for _, _, data in self.graph.edges(data=True):
            cells.append((data, (choices[data["ends"][0]], choices[data["ends"][1]]), None))
        costs, lasting, steps = [], [], defaultdict[int, Any](int)
        for data, cell, interval in cells:
            costs.append(data["cost"].item(cell))
            usage = 0 if data["usage"] is None else data["usage"].item(cell)
            if interval is None:
                lasting.append(usage)
            elif interval[0] < interval[1]:
                steps[interval[0]] += usage
                steps[interval[1]] -= usage
        peak = max(accumulate(steps[time] for time in sorted(steps)[:-1]), default=0)
        return _total(costs), _total([*lasting, peak])

    def listing(self, batch_axes: int = 0) -> Listing:
        """Number the nodes in the order they were added, and check that the tables' shapes agree."""
        keys, terms = list(self.graph), [data for _, data in self.graph.nodes(data=True)]
        number = {key: index for index, key in enumerate(keys)}
        sizes = tuple(map(_size, keys, terms))
        scopes: list[Scope] = [(index,) for index in range(len(keys))]
        for key, neighbours in self.graph.adjacency():
            for other, data in neighbours.items():
                if data["ends"][0] == key:
                    scopes.append((number[key], number[other]))
                    terms.append(data)
        seen: dict[tuple[int, ...], int] = {}
        tables: list[tuple[Array, Array | None]] = []
        table_of = []
        for scope, data in zip(scopes, terms, strict=True):
            cost, usage = data["cost"], data["usage"]
            table = seen.setdefault((id(cost), id(usage), len(scope), sizes[scope[0]], sizes[scope[-1]]), len(seen))
            table_of.append(table)
            if table == len(tables):
                _check_shape([keys[i] for i in scope], tuple([sizes[i] for i in scope]), batch_axes, cost, usage)
                tables.append((cost, usage))
        intervals = {number[key]: interval for key, interval in self.intervals.items()}
        return Listing(keys, sizes, tuple(scopes), tuple(table_of), tables, intervals)

    def _add_to(self, held: dict[str, Any], cost: Array, usage: Array | None, ends: tuple[Hashable, ...]) -> None:
        for field, table in (("cost", cost), ("usage", usage)):
            if table is None:
                continue
            if (before := held[field]) is not None:
                if before.ndim != table.ndim or before.shape[: len(ends)] != table.shape[: len(ends)]:
                    raise InputError(
                        f"The {field} of {_name(ends)} has shape {before.shape}, so {table.shape} cannot be added."
                    )
                if (key := (id(before), id(table))) not in self._derived:
                    self._derived[key] = (_added(before, table), before, table)
                table = self._derived[key][0]
            held[field] = table

    def _view(self, subscripts: str, table: Array) -> Array:
        if (key := (subscripts, id(table))) not in self._derived:
            self._derived[key] = (np.einsum(subscripts, table), table)
        return self._derived[key][0]


def is_whole(table: Array) -> bool:
    """Python's own integers make an array of objects."""
    return table.dtype.kind in "iuO"


def _added(a: Array, b: Array) -> Array:
    if is_whole(a) and is_whole(b):
        largest = sum(max(int(table.max(initial=0)), -int(table.min(initial=0))) for table in (a, b))
        a, b = (table.astype(object if largest >> 63 else np.int64) for table in (a, b))
    total: Array = a + b
    return total


def _total(values: list[Any]) -> float:
    total: float = sum(values)
    return total if isinstance(total, int) else fsum(values)


def _name(ends: Any) -> str:
    return f"node {ends[0]!r}" if len(ends) == 1 else f"the edge from {ends[0]!r} to {ends[1]!r}"


def _size(key: Hashable, data: dict[str, Any]) -> int:
    if not data or not data["cost"].ndim or not len(data["cost"]):
        raise InputError(f"Node {key!r} has no choices. Call add_node with one cost per choice.")
    return len(data["cost"])


def _check_shape(ends: list[Hashable], shape: Scope, batch_axes: int, cost: Array, usage: Array | None) -> None:
    if cost.shape[: len(shape)] != shape or cost.ndim != len(shape) + batch_axes:
        wanted = f"{shape} and then a batch axis" if batch_axes else f"{shape}"
        raise InputError(f"The cost of {_name(ends)} has shape {cost.shape}. It needs the shape {wanted}.")
    if usage is not None and usage.shape != shape:
        raise InputError(f"The usage of {_name(ends)} has shape {usage.shape}. It needs the shape {shape}.")
