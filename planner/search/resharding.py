"""The cheapest route between every pair of a tensor's layouts, in every column at once."""

from __future__ import annotations

from functools import lru_cache
from itertools import combinations, product
from typing import NamedTuple

import networkx as nx
import numpy as np

from planner.search.columns import Columns, Floats, Ints, MinPlus, masks_where, split_masks
from planner.search.menus import PARTIAL, REPLICATED, Side
from strategy.graph import Shape
from strategy.routes import MoveKind

AxisStates = tuple[tuple[int, ...], ...]  # the states that routes may visit on each axis


class Payload(NamedTuple):
    """What the price of moving a tensor depends on."""

    factors: Shape
    batch: int | None
    itemsize: int

    def bytes(self, columns: Columns, states: Ints) -> Floats:
        """[row, column]"""
        shards = columns.shards(self.factors, self.batch, split_masks(states, len(self.factors)))
        return np.asarray(shards.prod(axis=0) * self.itemsize)


@lru_cache(maxsize=2**12)
def visited_states(source: Side, target: Side) -> AxisStates:
    """The states at both ends, and replication. Outer axes that neither end changes stay as they are."""
    visited: list[tuple[int, ...]] = []
    for ours, theirs in zip(source, target, strict=True):
        states = {state for pair in ours + theirs for state in pair}
        is_fixed = len(states) == 1 and all(len(outer) == 1 for outer in visited)
        visited.append(tuple(sorted(states if is_fixed else states | {REPLICATED})))
    return tuple(visited)


@lru_cache(maxsize=2**8)
def single_moves(visited: AxisStates) -> tuple[Ints, dict[MoveKind, tuple[Ints, Ints, Ints]]]:
    """Every layout as states[layout, axis], and for each kind of move its sources, targets and masks of axes."""
    states = np.array(list(product(*visited)), dtype=np.int64)
    before, after = states[:, None], states[None]
    moves = before != after
    for outer, inner in combinations(range(len(visited)), 2):
        for end in (before, after):  # pieces nest, so an axis that leaves or joins a factor moves those inside it too
            moves[..., inner] |= moves[..., outer] & (end[..., outer] == end[..., inner]) & (end[..., inner] >= 0)
    changes = {
        MoveKind.SLICE: (before == REPLICATED) & (after >= 0),
        MoveKind.MASK: (before == REPLICATED) & (after == PARTIAL),
        MoveKind.ALL_GATHER: (before >= 0) & (after == REPLICATED),
        MoveKind.REDUCE_SCATTER: (before == PARTIAL) & (after >= 0),
        MoveKind.ALL_REDUCE: (before == PARTIAL) & (after == REPLICATED),
        MoveKind.ALL_TO_ALL: (before >= 0) & (after >= 0),
    }
    masks = masks_where(moves)
    pairs = {kind: np.nonzero((masks > 0) & (change | ~moves).all(axis=-1)) for kind, change in changes.items()}
    return states, {kind: (pair[0], pair[1], masks[pair]) for kind, pair in pairs.items() if len(pair[0])}


class RouteTable:
    def __init__(self, columns: Columns, payload: Payload, visited: AxisStates, min_plus: MinPlus) -> None:
        self._visited = visited
        self.states, moves = single_moves(visited)
        count = len(self.states)
        shards = columns.shards(payload.factors, payload.batch, split_masks(self.states, len(payload.factors)))
        self.bytes = shards.prod(axis=0) * payload.itemsize
        self._moves = np.full((count, count, len(columns)), np.inf, dtype=np.float32)
        self._moves[range(count), range(count)] = 0
        for kind, (sources, targets, masks) in moves.items():
            self._moves[sources, targets] = self._price(columns, kind, shards, sources, targets, masks)
        self.seconds: Floats = self._moves
        # A best route changes each axis that can move at most three times, and each squaring doubles the moves.
        for _ in range((3 * sum(len(states) > 1 for states in visited) - 1).bit_length()):
            self.seconds = min_plus(self.seconds, self.seconds)
        self._graphs: dict[int, nx.DiGraph[int]] = {}

    def _price(
        self, columns: Columns, kind: MoveKind, shards: Floats, sources: Ints, targets: Ints, masks: Ints
    ) -> Floats:
        before, after, ranks = self.bytes[sources], self.bytes[targets], columns.ranks[masks]
        if kind.is_local:
            return np.where(ranks > 1, columns.streaming(2 * after), 0)
        size = before if kind in (MoveKind.ALL_REDUCE, MoveKind.ALL_TO_ALL) else np.minimum(before, after) * ranks
        has_rows, is_strided = np.zeros((2, *before.shape), dtype=bool)
        for old, new in zip(shards[:, sources], shards[:, targets], strict=True):
            is_strided |= has_rows & (old != new)
            has_rows |= np.maximum(old, new) > 1
        packing = np.where(is_strided, columns.streaming(2 * np.maximum(before, after)), 0)
        return columns.collective(kind, size, masks) + packing

    def index(self, states: Ints) -> Ints:
        """The number of each layout in states[..., axis]."""
        digits = [np.searchsorted(visited, states[..., axis]) for axis, visited in enumerate(self._visited)]
        return np.asarray(np.ravel_multi_index(digits, tuple(map(len, self._visited))))

    def path(self, column: int, source: Ints, target: Ints) -> Ints:
        """The states along the cheapest route, both ends included."""
        if column not in self._graphs:
            self._graphs[column] = nx.DiGraph()
            pairs = np.nonzero(np.isfinite(self._moves[..., column]))
            weights = self._moves[..., column][pairs].astype(float) + 1e-12  # of equal routes, the shorter
            self._graphs[column].add_weighted_edges_from(
                zip(*(part.tolist() for part in (*pairs, weights)), strict=True)
            )
        return self.states[nx.dijkstra_path(self._graphs[column], int(self.index(source)), int(self.index(target)))]
