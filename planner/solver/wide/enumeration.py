"""Models so small that every plan can be priced."""

from math import inf

import numpy as np

from planner.solver.graph import Array
from planner.solver.wide.model import COST, USAGE, Model

MAX_LOG_WORK = 22  # of plans times terms


def is_tiny(model: Model) -> bool:
    terms = len(model.sizes) + len(model.ends) + len(model.load_node) + len(model.room)
    return bool(np.log2(model.sizes).sum() + np.log2(terms) <= MAX_LOG_WORK)


def optimum(model: Model) -> tuple[Array, float]:
    """The best choices and their cost, which is inf if nothing fits."""
    strides = model.sizes.cumprod() // model.sizes
    plans = np.arange(model.sizes.prod()) // strides[:, None] % model.sizes[:, None]  # [node, plan]
    totals = model.unary[model.starts[:-1, None] + plans].sum(0)
    for (row, column), table in zip(model.ends, model.table_of, strict=True):
        totals += model.tables[table][plans[row], plans[column]]
    steps = np.zeros((len(model.room) + 1, plans.shape[1]))
    usages = model.load_usage[model.load_starts[:-1, None] + plans[model.load_node]]
    np.add.at(steps, model.load_span[:, 0], usages)
    np.add.at(steps, model.load_span[:, 1], -usages)
    steps[0] += totals[:, USAGE:].sum(1)
    costs = np.where((steps[:-1].cumsum(0) <= model.room[:, None]).all(0), totals[:, COST], inf)
    return plans[:, costs.argmin()], float(costs.min())
