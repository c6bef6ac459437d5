"""The unconstrained optimum of a whole batch of graphs that share one structure."""

from math import prod

import numpy as np

from cuda_kernels.cpu import minplus
from mesh.errors import InputError
from planner.solver.circuit import circuit_for
from planner.solver.contraction import MinPlus
from planner.solver.graph import Array, CostGraph

LIVE_ENTRIES = 1 << 24  # the batch is taken in parts, so that the tables of one part stay below this


def minimum_cost(graph: CostGraph, min_plus: MinPlus | None = None) -> Array:
    """The least cost for each entry of the tables' trailing batch axis; a lower bound on it if the graph is too wide.

    `min_plus(a, b)` gives the minimum over k of `a[i, k, n] + b[k, j, n]`. It gets contiguous arrays of one dtype.
    """
    listing = graph.listing(batch_axes=1)
    if not listing.keys:
        return np.zeros(1, np.float32)
    tables = [cost for cost, _ in listing.tables]
    lengths = {table.shape[-1] for table in tables}
    if len(lengths - {1}) > 1 or 0 in lengths:
        raise InputError(f"The tables have batches of {sorted(lengths)} entries. Give each the same number, or 1.")
    dtype = np.result_type(np.float32, *{table.dtype for table in tables})
    tables = [table.astype(dtype, copy=False) for table in tables]
    shapes = tuple([table.shape[:-1] for table in tables])
    circuit = circuit_for(listing.sizes, listing.scopes, listing.table_of, shapes, False)

    batch = max(lengths)
    step = max(1, LIVE_ENTRIES // sum(map(prod, circuit.shapes)))
    totals = np.empty(batch, dtype)
    for start in range(0, batch, step):
        part = [table if table.shape[-1] == 1 else table[..., start : start + step] for table in tables]
        totals[start : start + step] = circuit.inside(part, min_plus or minplus.min_plus)[-1]
    if not (totals >= 0).all():
        raise InputError("A cost is negative or NaN. Costs must be zero or more; use inf to forbid a choice.")
    return totals
