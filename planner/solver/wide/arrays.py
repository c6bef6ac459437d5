"""A model as the flat arrays that compiled code reads."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar, cast

import numba
import numpy as np

from planner.solver.graph import Array
from planner.solver.wide.model import COST, USAGE, Model, starts_of

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    """Kernels allocate nothing, so they need no reference counts, and a slice is free.

    Numba renews its cache when a kernel's own file changes. After editing one that others call, delete `__pycache__`.
    """
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"nnan", "nsz"}, "no_cfunc_wrapper": True}
    compiled = numba.njit(**options, _nrt=False)(function)
    with suppress(RuntimeError):  # no folder can be written to
        compiled.enable_caching()
    return cast(_Function, compiled)


class Loads(NamedTuple):
    first: Array  # [node + 1]
    begin: Array  # [load]
    end: Array  # [load]
    start: Array  # [load + 1]: where it starts in `usage`
    usage: Array


class Network(NamedTuple):
    """An edge is an arc at each of its ends. An arc's table has a row for each label of the node that it leaves."""

    first_label: Array  # [node + 1]
    first_arc: Array  # [node + 1]
    target: Array  # [arc]
    reverse: Array  # [arc]
    table: Array  # [arc]: where its table starts in `pair_cost`
    inbox: Array  # [arc + 1]: where the message from its target starts
    cost: Array  # [label]
    pair_cost: Array
    pair_usage: Array  # like `pair_cost`, or empty
    loads: Loads


def network_of(model: Model, ceiling: float) -> Network:
    """A forbidden entry costs `ceiling`, so that a plan with fewer of them counts as better."""
    nodes, edges = len(model.sizes), len(model.ends)
    source, target = model.ends.T.ravel(), model.ends[:, ::-1].T.ravel()
    order = np.lexsort((target, source))
    place = np.empty_like(order)
    place[order] = np.arange(2 * edges)
    tables = [*model.tables, *(table.swapaxes(0, 1) for table in model.tables)]
    table_starts = starts_of(np.array([len(table) * table.shape[1] for table in tables], np.int64))

    def pairs(channel: int) -> Array:
        flat = np.concatenate([np.zeros(0), *(table[..., channel].ravel() for table in tables)])
        return np.minimum(flat, ceiling, out=flat) if channel == COST else flat

    first_label, first_arc, target, reverse, table, inbox = (
        model.starts,
        starts_of(np.bincount(source, minlength=nodes)),
        target[order],
        np.roll(place, edges)[order],
        table_starts[np.append(model.table_of, model.table_of + len(model.tables))][order],
        starts_of(model.sizes[source[order]]),
    )
    return Network(
        first_label,
        first_arc,
        target,
        reverse,
        table,
        inbox,
        np.minimum(model.unary[:, COST], ceiling),
        pairs(COST),
        pairs(USAGE) if model.has_lasting_usage else np.zeros(0),
        loads_of(model),
    )


def loads_of(model: Model) -> Loads:
    first = starts_of(np.bincount(model.load_node, minlength=len(model.sizes)))
    begin, end, start = (np.array(one, np.int64) for one in (*model.load_span.T, model.load_starts))
    return Loads(first, begin, end, start, model.load_usage)
