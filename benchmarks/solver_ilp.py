"""A cost graph as the usual pairwise integer program, solved by HiGHS: the solver's oracle and its peer."""

from math import inf

import highspy
import numpy as np

from planner.solver import CostGraph, Solution


def solve_ilp(graph: CostGraph, limit: float | None, gap: float = 1e-3, seconds: float = inf) -> Solution | None:
    """One binary per choice, and one variable per allowed pair whose row and column sums equal its nodes' binaries."""
    listing = graph.listing()
    node_start = np.cumsum([0, *listing.sizes])
    costs, usages, entries = [], [], []  # entries: (rows, columns, coefficient)
    columns, rows = 0, len(listing.sizes)  # the first rows give each node one choice
    for scope, table in zip(listing.scopes, listing.table_of, strict=True):
        cost, usage = listing.tables[table]
        cells = np.nonzero((cost < inf) | (len(scope) == 1))
        variables = columns + np.arange(len(cells[0]))
        columns += len(variables)
        costs.append(cost[cells])
        usages.append(np.zeros(len(variables)) if usage is None else usage[cells])
        if len(scope) == 1:
            entries.append((np.full(len(variables), scope[0]), variables, 1.0))
            continue
        for node, choice in zip(scope, cells, strict=True):
            every = np.arange(listing.sizes[node])
            entries += [(rows + choice, variables, 1.0), (rows + every, node_start[node] + every, -1.0)]
            rows += len(every)

    # HiGHS's tolerances are absolute, so seconds and bytes are brought near 1.
    cost, usage = np.concatenate(costs), np.concatenate(usages)
    allowed = cost < inf
    cost_unit = float(np.median(positive)) / 100 if (positive := cost[allowed & (cost > 0)]).size else 1.0
    usage_unit = abs(limit or 1.0) / 1000
    row, column = (np.concatenate([entry[axis] for entry in entries]) for axis in (0, 1))
    coefficient = np.concatenate([np.full(len(variables), value) for _, variables, value in entries])
    by_row, sums = row.argsort(kind="stable"), (np.arange(rows) < len(listing.sizes)).astype(float)
    binaries, used = np.arange(node_start[-1]), np.flatnonzero(usage)

    highs = highspy.Highs()
    for option, setting in {"output_flag": False, "threads": 1, "mip_rel_gap": gap, "time_limit": seconds}.items():
        highs.setOptionValue(option, setting)
    highs.addVars(columns, np.zeros(columns), allowed.astype(float))
    highs.changeColsCost(columns, np.arange(columns), np.where(allowed, cost, 0) / cost_unit)
    highs.changeColsIntegrality(len(binaries), binaries, np.ones(len(binaries), np.uint8))
    starts = row[by_row].searchsorted(np.arange(rows))
    highs.addRows(rows, sums, sums, len(row), starts, column[by_row], coefficient[by_row])
    if limit is not None:
        highs.addRow(-inf, limit / usage_unit, len(used), used, usage[used] / usage_unit)
    highs.run()
    if highs.getModelStatus() == highspy.HighsModelStatus.kInfeasible:
        return None
    if not highs.getSolution().value_valid:
        raise TimeoutError(f"HiGHS found no plan in {seconds} s.")
    picked = np.split(np.array(highs.getSolution().col_value[: len(binaries)]), node_start[1:-1])
    choices = {key: int(values.argmax()) for key, values in zip(listing.keys, picked, strict=True)}
    return Solution(choices, *graph.evaluate(choices), highs.getInfo().mip_dual_bound * cost_unit)
