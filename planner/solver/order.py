"""Choose the order in which nodes are eliminated, and spell it out as joins of two tables at a time."""

from collections import deque
from collections.abc import Iterable, Sequence
from functools import lru_cache
from heapq import heapify, heappop, heappush
from math import log2, prod
from typing import NamedTuple

from planner.solver.contraction import Contraction, contraction
from planner.solver.graph import Scope

MAX_NEIGHBOURS = 21  # an exact order is given up at a node with more


class Order(NamedTuple):
    """Tables are numbered: first the terms, then one that holds a single zero, then the result of each join.

    A join that drops an axis has the node that it eliminates under label 0. The last table is the total.
    """

    joins: list[tuple[int, int, Contraction]]
    scopes: list[Scope]
    buckets: list[tuple[int, list[int]]]  # each node in turn, with the tables that its elimination made


@lru_cache(maxsize=16)
def balanced_order(scopes: tuple[Scope, ...], nodes: int) -> Order | None:
    """An exact order that depends on the edges alone, and halves a chain in rounds rather than eating it from one end.

    Repeated blocks then make repeated joins at every level, so a chain of L equal layers has O(log L) distinct ones.
    """
    return _Builder(scopes, nodes, None).run(None)


@lru_cache(maxsize=64)
def smallest_first_order(scopes: tuple[Scope, ...], sizes: tuple[int, ...], split_above: int | None) -> Order | None:
    """Always take the node with the smallest bucket. Buckets of more than `split_above` entries become mini-buckets."""
    return _Builder(scopes, len(sizes), sizes).run(split_above)


class _Builder:
    def __init__(self, scopes: tuple[Scope, ...], nodes: int, sizes: tuple[int, ...] | None) -> None:
        self.sizes = sizes
        self.weights = [1] * nodes if sizes is None else [round(1024 * log2(size)) for size in sizes]
        self.scopes: list[Scope] = [*scopes, ()]
        self.zero = len(scopes)
        self.joins: list[tuple[int, int, Contraction]] = []
        self.tables_at: list[dict[int, None]] = [{} for _ in range(nodes)]
        self.shared: list[dict[int, int]] = [{} for _ in range(nodes)]  # how many live tables tie two nodes
        self.width = [0] * nodes  # the summed weights of a node's neighbours
        self.depth = [0] * nodes  # the longest run of eliminations that has reached a node
        for table in range(len(scopes)):
            self._link(table)

    def run(self, split_above: int | None) -> Order | None:
        priorities: list[tuple[int, ...] | None] = [self._priority(node) for node in range(len(self.width))]
        heap = [priority for priority in priorities if priority]
        heapify(heap)
        buckets, totals = [], []
        while heap:
            priority = heappop(heap)
            node = priority[-1]
            if priority is not priorities[node]:
                continue
            priorities[node] = None
            neighbours, tables = list(self.shared[node]), list(self.tables_at[node])
            if split_above is None and len(neighbours) > MAX_NEIGHBOURS:
                return None
            parts = [tables] if split_above is None or len(neighbours) <= 2 else self._split(tables, split_above)
            made = [self._eliminate(node, part) for part in parts]
            buckets.append((node, made))
            for table in made:
                self._link(table)
            for table in tables:
                self._unlink(table)
            totals += [table for table in made if not self.scopes[table]]
            for other in neighbours:
                self.depth[other] = max(self.depth[other], self.depth[node] + 1)
                priorities[other] = priority = self._priority(other)
                heappush(heap, priority)
        self._sum(totals or [self.zero], 0)
        return Order(self.joins, self.scopes, buckets)

    def _priority(self, node: int) -> tuple[int, ...]:
        width = self.width[node]
        return (max(width, 2) if self.sizes is None else width + self.weights[node]), self.depth[node], width, node

    def _link(self, table: int) -> None:
        scope = self.scopes[table]
        for node in scope:
            self.tables_at[node][table] = None
            shared = self.shared[node]
            for other in scope:
                if other in shared:
                    shared[other] += 1
                elif other != node:
                    shared[other] = 1
                    self.width[node] += self.weights[other]

    def _unlink(self, table: int) -> None:
        scope = self.scopes[table]
        for node in scope:
            del self.tables_at[node][table]
            shared = self.shared[node]
            for other in scope:
                if other != node:
                    shared[other] -= 1
                    if not shared[other]:
                        del shared[other]
                        self.width[node] -= self.weights[other]

    def _entries(self, nodes: Iterable[int]) -> int:
        return prod([self.sizes[node] if self.sizes else 2 for node in nodes])

    def _split(self, tables: list[int], limit: int) -> list[list[int]]:
        """Pack a bucket into mini-buckets, first fit and largest first."""
        parts: list[tuple[set[int], list[int]]] = []
        for table in sorted(tables, key=lambda table: -self._entries(self.scopes[table])):
            for nodes, members in parts:
                union = nodes.union(self.scopes[table])
                if union == nodes or (len(union) <= MAX_NEIGHBOURS and self._entries(union) <= limit):
                    nodes |= union
                    members.append(table)
                    break
            else:
                parts.append((set(self.scopes[table]), [table]))
        return [members for _, members in parts]

    def _eliminate(self, node: int, tables: list[int]) -> int:
        """Join small tables first, so that the widest sum is the last, whose minimum is taken on the fly."""
        groups: dict[Scope, list[int]] = {}
        for table in tables:
            groups.setdefault(tuple(sorted(self.scopes[table])), []).append(table)
        *first, last = [self._sum(groups[scope], node) for scope in sorted(groups, key=self._entries)]
        joined = first[0] if first else self.zero
        for table in first[1:]:
            joined = self._join(joined, table, node, drop=False)
        return self._join(joined, last, node, drop=True)

    def _sum(self, tables: Sequence[int], node: int) -> int:
        """Add tables of one scope as a balanced tree, which repeats itself if they do."""
        queue = deque(tables)
        while len(queue) > 1:
            queue.append(self._join(queue.popleft(), queue.popleft(), node, drop=False))
        return queue[0]

    def _join(self, left: int, right: int, node: int, drop: bool) -> int:
        nodes = {*self.scopes[left], *self.scopes[right]}
        joint = (node, *sorted(nodes - {node})) if nodes else ()
        labels = tuple(map(joint.index, self.scopes[left])), tuple(map(joint.index, self.scopes[right]))
        self.joins.append((left, right, contraction(*labels, tuple(range(drop, len(joint))))))
        self.scopes.append(joint[drop:])
        return len(self.scopes) - 1
