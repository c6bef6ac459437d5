"""Replace the limit by a price per byte, and search for the price that proves the most."""

from math import inf

import networkx as nx
import numpy as np

from planner.solver.circuit import Circuit
from planner.solver.graph import Array
from planner.solver.incumbent import ROUNDING, Incumbent
from planner.solver.problem import Assignment

MAX_ROUNDS = 24
BATCH_WORK = 1 << 13  # additions per gate that cost about as much as calling NumPy for it
MAX_BATCH = 5
TIE_BREAK = 1e-10  # the share of the cost that all usage is worth when it only breaks ties


def sweep(state: Incumbent, circuit: Circuit) -> tuple[float, Assignment]:
    """Raise the bound and offer plans. Returns the best price, and the assignment of least usage."""
    problem = state.problem
    inside = circuit.inside(problem.priced([0.0, inf]))
    least_cost, least_usage = inside[-1].tolist()
    state.prove(least_cost)
    cheap, small = (state.offer(circuit.decode(inside, price)) for price in range(2))
    smallest = small
    if (circuit.order.exact and not state.fits(small)) or least_usage - ROUNDING * abs(least_usage) > state.limit:
        state.prove(inf)
        return 0.0, smallest
    if cheap.usage <= state.limit:
        if cheap.usage > small.usage and cheap.cost < inf:
            positive = problem.cost[problem.cost > 0]
            price = TIE_BREAK * (cheap.cost or min(positive.min(initial=inf), 1.0)) / (cheap.usage - small.usage)
            state.offer(circuit.decode(circuit.inside(problem.priced([price])), 0))
        return 0.0, smallest

    batch = min(MAX_BATCH, 1 + BATCH_WORK * len(circuit.gates) // circuit.work)
    low, high, best_price = 0.0, inf, 0.0
    for _ in range(MAX_ROUNDS):
        if state.finished or not (cheap.cost < small.cost < inf and small.usage <= state.limit):
            break
        # The two assignments cost the same at this price, and no price proves more than they do there.
        crossing = (small.cost - cheap.cost) / (cheap.usage - small.usage)
        reachable = cheap.cost + crossing * (cheap.usage - state.limit)
        if reachable - state.bound <= max(state.tolerance / 4, 100 * ROUNDING) * reachable:
            break
        top = high if high < inf else min(crossing, cheap.cost / (cheap.usage - state.limit) or inf)
        bottom = low or min(top, crossing) / 256
        prices = np.sort(np.append(bottom * (top / bottom) ** (np.arange(1, batch) / batch), crossing))
        inside = circuit.inside(problem.priced(prices))
        bounds = inside[-1] - prices * state.limit - ROUNDING / 100 * np.abs(inside[-1])
        at = int(bounds.argmax())
        if bounds[at] > state.bound:
            best_price = float(prices[at])
            state.prove(float(bounds[at]))
        # The bound is concave in the price, so the limit is crossed next to its peak.
        while 0 <= at < len(prices) and low < prices[at] < high:
            found = state.offer(circuit.decode(inside, at))
            if found.usage > state.limit:
                cheap, low, at = found, float(prices[at]), at + 1
            else:
                small, high, at = found, float(prices[at]), at - 1
    if not state.finished and state.fits(small) and cheap.cost < inf:
        state.offer(_blend(state, cheap, small))
    return best_price, smallest


def _blend(state: Incumbent, cheap: Assignment, small: Assignment) -> Array:
    """Spend the room that `small` leaves on parts of `cheap`, since a price moves all equal layers at once.

    The nodes on which the two differ fall into parts with no edge between them, so each part can be taken alone.
    """
    problem = state.problem
    differs = cheap.choices != small.choices
    rows, columns = problem.row_node, problem.column_node
    inner = differs[rows] & differs[columns] & (rows != columns)
    parts: nx.utils.UnionFind[int] = nx.utils.UnionFind()
    for row, column in zip(rows[inner].tolist(), columns[inner].tolist(), strict=True):
        parts.union(row, column)
    part_of = np.arange(len(differs))
    for node in list(parts):
        part_of[node] = parts[node]
    part_of_term = part_of[np.where(differs[rows], rows, columns)]
    before, after = problem.entries(small.choices), problem.entries(cheap.choices)
    saved = np.bincount(part_of_term, problem.cost[before] - problem.cost[after], len(differs))
    needed = np.bincount(part_of_term, problem.usage[after] - problem.usage[before], len(differs))

    worthwhile = np.flatnonzero(saved > 0)
    bytes_per_second = (needed[worthwhile] / saved[worthwhile]).astype(np.float32)  # rounded: ties go by size
    taken = np.zeros(len(differs), bool)
    room = state.limit - small.usage
    for part in worthwhile[np.lexsort((-needed[worthwhile], bytes_per_second))].tolist():
        if needed[part] <= room:
            room -= needed[part]
            taken[part] = True
    return np.where(taken[part_of], cheap.choices, small.choices)
