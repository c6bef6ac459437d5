"""Exact reductions: each leaves a smaller model with the same optimum."""

from collections.abc import Callable
from math import inf
from typing import Any

import numpy as np

from planner.solver.graph import Array
from planner.solver.wide.arrays import Network, kernel, network_of
from planner.solver.wide.model import COST, Model, runs, starts_of
from planner.solver.wide.rewriting import Substitution, substitute
from planner.solver.wide.timeline import compact_loads, oversized

WORTHWHILE = 0.97  # rounds go on while each leaves at most this share of the work
COMPARISONS = 64  # rivals that a label may be compared with in full, which bounds the time on large nodes


def reduce(model: Model, stopped: Callable[[], bool]) -> tuple[Model, list[Substitution]] | None:
    """The smaller model and the steps that led to it, or None if no plan can exist."""
    steps: list[Substitution] = []
    model = compact_loads(model)
    while True:
        before, barred = model.work, oversized(model) | (model.unary[:, COST] == inf)
        if steps:  # the first round tidies the tables, which lets most comparisons end early
            _bar_dominated(network_of(model, 1e300), barred)
        if (step := _shrinking(model, ~barred)) is None:
            return None
        steps.append(step)
        model = compact_loads(substitute(model, step))
        if (len(steps) > 1 and model.work > WORTHWHILE * before) or stopped():
            return model, steps


def _shrinking(model: Model, allowed: Array) -> Substitution | None:
    """Keep the allowed labels, merge each forced node into the one that forces it, and all settled nodes into one."""
    sizes = np.add.reduceat(allowed.astype(np.int64), model.starts[:-1])
    if not sizes.all():
        return None
    kept = np.flatnonzero(allowed) - np.repeat(model.starts[:-1], sizes)
    kept_starts = starts_of(sizes)
    followers = _followers(model, sizes)
    root = np.arange(len(sizes))
    for node, parent, _ in followers:
        root[node] = root[parent]
    lengths = sizes[root]
    starts, choices = starts_of(lengths), kept[runs(kept_starts[root], lengths)]
    at = starts.tolist()
    for node, parent, function in followers:
        choices[at[node] : at[node + 1]] = function[choices[at[parent] : at[parent + 1]]]
    root[lengths == 1] = root[lengths.argmin()]
    roots, leader = np.unique(root, return_inverse=True)
    return Substitution(sizes[roots], leader, choices)


def _followers(model: Model, sizes: Array) -> list[tuple[int, int, Array]]:
    """Nodes with a neighbour that forces them, and their choice for each of its. That neighbour is listed earlier."""
    functions: list[Any] = []
    for table in model.tables:
        finite = table[..., COST] < inf
        is_sparse = np.count_nonzero(finite) <= max(finite.shape)
        functions += [finite.argmax(axis) if is_sparse and finite.sum(axis).max() <= 1 else None for axis in (1, 0)]
    sides = (2 * model.table_of[:, None] + [0, 1]).ravel()
    is_forcing = np.array([function is not None for function in functions], bool)[sides]
    is_forcing &= np.repeat((sizes[model.ends] > 1).all(1), 2)
    forced: dict[int, list[tuple[int, int]]] = {}
    arcs = model.ends.ravel(), model.ends[:, ::-1].ravel(), sides
    for parent, node, side in zip(*(column[is_forcing].tolist() for column in arcs), strict=True):
        forced.setdefault(parent, []).append((node, side))
    followers, seen = [], set()
    for root in sorted(forced, key=lambda node: -sizes[node]):
        reached = [] if root in seen else [root]
        seen.add(root)
        for parent in reached:
            for node, side in forced.get(parent, ()):
                if node not in seen:
                    seen.add(node)
                    reached.append(node)
                    followers.append((node, parent, functions[side]))
    return followers


@kernel
def _bar_dominated(net: Network, barred: Array) -> None:
    """Bar each label that another matches in cost and in usage, whatever the neighbours choose."""
    loads = net.loads
    for node in range(len(net.first_label) - 1):
        first = net.first_label[node]
        size = net.first_label[node + 1] - first
        for worse in range(size - 1, -1, -1):
            tries = COMPARISONS
            for better in range(size):
                if barred[first + worse] or not tries:
                    break
                margin = net.cost[first + worse] - net.cost[first + better]
                if margin < 0 or better == worse or barred[first + better]:
                    continue
                for load in range(loads.first[node], loads.first[node + 1]):
                    if loads.usage[loads.start[load] + better] > loads.usage[loads.start[load] + worse]:
                        margin = -1.0
                        break
                tries -= margin >= 0
                for arc in range(net.first_arc[node], net.first_arc[node + 1]):
                    if margin < 0:
                        break
                    other = net.first_label[net.target[arc]]
                    width, loss = net.first_label[net.target[arc] + 1] - other, 0.0
                    for column in range(width):
                        if not barred[other + column]:
                            a, b = net.table[arc] + worse * width + column, net.table[arc] + better * width + column
                            loss = max(loss, net.pair_cost[b] - net.pair_cost[a])
                            if len(net.pair_usage) and net.pair_usage[b] > net.pair_usage[a]:
                                loss = inf
                            if loss > margin:
                                break
                    margin -= loss
                barred[first + worse] = margin >= 0
