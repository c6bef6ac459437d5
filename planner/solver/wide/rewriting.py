"""The one rewrite behind every reduction: each node's choice becomes a function of the choice of some new node."""

from dataclasses import replace
from itertools import pairwise
from math import inf
from typing import NamedTuple

import numpy as np

from planner.solver.graph import Array
from planner.solver.wide.model import Model, runs, starts_of


class Substitution(NamedTuple):
    """Old node `i` follows new node `leader[i]`. Its run of `choices` has its choice for each of the leader's."""

    sizes: Array  # of the new nodes
    leader: Array
    choices: Array

    @property
    def starts(self) -> Array:
        return starts_of(self.sizes[self.leader])

    def restore(self, choices: Array) -> Array:
        found: Array = self.choices[self.starts[:-1] + choices[self.leader]]
        return found


def substitute(model: Model, step: Substitution) -> Model:
    lengths, starts = step.sizes[step.leader], step.starts
    old = np.repeat(model.starts[:-1], lengths) + step.choices
    unary = np.zeros((step.sizes.sum(), model.unary.shape[1]))
    _add_at(unary, runs(starts_of(step.sizes)[step.leader], lengths), model.unary[old])

    load_lengths = lengths[model.load_node]
    entries = (
        np.repeat(model.load_starts[:-1], load_lengths) + step.choices[runs(starts[model.load_node], load_lengths)]
    )

    # Nodes that are rewritten alike keep their tables shared.
    packed, width, known = step.choices.tobytes(), step.choices.itemsize, dict[bytes, int]()
    way_of = np.array([known.setdefault(packed[a:b], len(known)) for a, b in pairwise((starts * width).tolist())])
    ways = [np.frombuffer(way, step.choices.dtype) for way in known]
    ends = step.leader[model.ends]
    kinds, table_of = distinct_rows(model.table_of, *way_of[model.ends].T, np.sign(ends[:, 1] - ends[:, 0]) + 1)
    tables = []
    for table, rows, columns, direction in kinds.tolist():
        if direction == 1:  # both ends follow one node
            tables.append(model.tables[table][ways[rows], ways[columns]][:, None])
        else:
            cut = model.tables[table].take(ways[rows], 0).take(ways[columns], 1)
            tables.append(cut if direction else cut.swapaxes(0, 1))
    loads = step.leader[model.load_node], model.load_span, model.load_usage[entries]
    return tidied(Model(step.sizes, unary, np.sort(ends, 1), table_of, tables, *loads, model.room))


def tidied(model: Model) -> Model:
    """Add up parallel edges, move what depends on one end alone to that end, and drop the edges that this empties.

    A choice that no choice of some neighbour allows is then forbidden. A loop's table has one column.
    """
    if not len(model.ends):
        return replace(model, tables=[])
    ends, table_of, sums = _merge_parallel(model)
    tables: list[Array] = []
    known: dict[tuple[int, int], int] = {}
    kept, moved = [], []
    for table in sums:
        for axis in (1, 0):
            moved.append(floor := table.min(axis))
            floor = np.where(floor < inf, floor, 0)
            table = table - (floor[:, None] if axis else floor)
        if min(table.shape[:2]) == 1 or not table.any():
            kept.append(-1)
            continue
        index = known.setdefault((len(table), hash(table.tobytes())), len(tables))
        if index == len(tables) or not np.array_equal(table, tables[index]):
            index = len(tables)
            tables.append(table)
        kept.append(index)
    lengths = np.array([len(floor) for floor in moved])
    sides = (2 * table_of[:, None] + [0, 1]).ravel()
    is_real = np.stack([np.ones(len(ends), bool), ends[:, 0] != ends[:, 1]], 1).ravel()
    nodes, sides = ends.ravel()[is_real], sides[is_real]
    unary, floors = model.unary.copy(), np.concatenate(moved)
    _add_at(unary, runs(model.starts[nodes], lengths[sides]), floors[runs(starts_of(lengths)[sides], lengths[sides])])
    table_of = np.array(kept)[table_of]
    return replace(model, unary=unary, ends=ends[table_of >= 0], table_of=table_of[table_of >= 0], tables=tables)


def distinct_rows(*columns: Array) -> tuple[Array, Array]:
    """The distinct rows of some columns of numbers from 0 up, and each row's place among them."""
    key = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        if int(key.max(initial=0)) * (base := int(column.max(initial=0)) + 1) >> 62:
            key = np.unique(key, return_inverse=True)[1]
        key = key * base + column
    _, first, place = np.unique(key, return_index=True, return_inverse=True)
    return np.stack(columns, 1)[first], place


def _merge_parallel(model: Model) -> tuple[Array, Array, list[Array]]:
    order = np.lexsort((model.table_of, model.ends[:, 0] * len(model.sizes) + model.ends[:, 1]))
    ends, table_of = model.ends[order], model.table_of[order]
    first = np.flatnonzero(np.append(True, (ends[1:] != ends[:-1]).any(1)))
    members, known = table_of.tolist(), dict[tuple[int, ...], int]()
    sum_of = [known.setdefault(tuple(members[a:b]), len(known)) for a, b in pairwise([*first.tolist(), len(ends)])]
    sums = [sum((model.tables[table] for table in rest), model.tables[head]) for head, *rest in known]
    return ends[first], np.array(sum_of), sums


def _add_at(unary: Array, labels: Array, amounts: Array) -> None:
    for channel in range(unary.shape[1]):
        unary[:, channel] += np.bincount(labels, amounts[:, channel], len(unary))
