"""The unconstrained optimum of a whole batch of graphs that share one structure."""

from math import prod

import numpy as np

from cuda_kernels.cpu import minplus
from mesh.errors import InputError
from planner.solver.circuit import bounding_circuit
from planner.solver.contraction import MinPlus
from planner.solver.graph import Array, CostGraph

# The batch is taken in parts. These limit the entries of the largest table of a part.
MAX_ENTRIES = 1 << 24
CACHED_ENTRIES = 1 << 17  # for the NumPy kernel; another may prefer few large calls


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
    circuit = bounding_circuit(listing.sizes, listing.scopes, listing.table_of, shapes)

    batch = max(lengths)
    largest, min_plus = max(map(prod, circuit.shapes)), min_plus or minplus.min_plus
    step = max(1, MAX_ENTRIES // largest)
    if min_plus is minplus.min_plus:
        step = min(step, max(minplus.BATCH_STEP, CACHED_ENTRIES // largest))
    totals = np.empty(batch, dtype)
    for start in range(0, batch, step):
        part = [table if table.shape[-1] == 1 else table[..., start : start + step] for table in tables]
        totals[start : start + step] = circuit.total(part, min_plus)
    if not (totals >= 0).all():
        raise InputError("A cost is negative or NaN. Costs must be zero or more; use inf to forbid a choice.")
    return totals
