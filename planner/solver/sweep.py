"""Replace the limit by a price per byte, and search for the price that proves the most."""

from math import inf
from typing import NamedTuple

import networkx as nx
import numpy as np

from planner.solver.graph import Array
from planner.solver.incumbent import GATE_EFFORT, ROUNDING, Incumbent
from planner.solver.problem import Assignment

MAX_ROUNDS = 32
MAX_BATCH = 4  # prices in one pass
FIRST_SPAN = 256  # how far below the highest price a round looks, until some price has proven too low
TIE_BREAK = 1e-10  # the share of the cost that all usage is worth when it only breaks ties


class Bracket(NamedTuple):
    """The best assignments at a price too low to keep the limit, and at one high enough."""

    cheap: Assignment
    small: Assignment
    price: float = 0.0  # that proved the most


def extremes(state: Incumbent) -> Bracket:
    """Offer the cheapest and the smallest assignment, and see whether anything can fit."""
    inside = state.inside(state.problem.priced([0.0, inf]))
    cheap, small = (state.offer(state.circuit.decode(inside, price)) for price in range(2))
    state.prove(cheap.cost if state.fits(small) else inf)
    return Bracket(cheap, small)


def try_prices(state: Incumbent, prices: Array) -> tuple[list[Array], int, float]:
    """One pass: its tables, the place of the price that proves the most, and the bound that it proves."""
    inside = state.inside(state.problem.priced(prices))
    bounds = inside[-1] - prices * state.limit - ROUNDING / 100 * np.abs(inside[-1])
    state.prove(float(bounds.max()))
    return inside, int(bounds.argmax()), float(bounds.max())


def sweep(state: Incumbent) -> Bracket:
    """Raise the bound as far as a price can, and offer the plans met on the way."""
    problem, circuit = state.problem, state.circuit
    cheap, small, best_price = extremes(state)
    if state.fits(cheap) and cheap.usage > small.usage:
        cost = cheap.cost or problem.cost[problem.cost > 0].min(initial=1.0)
        state.offer(circuit.decode(state.inside(problem.priced([TIE_BREAK * cost / (cheap.usage - small.usage)])), 0))

    # More prices in a pass save rounds, which pays only while calling NumPy costs more than its work.
    batch = min(MAX_BATCH, 1 + GATE_EFFORT // 2 * len(circuit.gates) // circuit.work)
    low, high = 0.0, inf
    for _ in range(MAX_ROUNDS):
        if state.finished:
            break
        # The two assignments cost the same at this price, and no price proves more than they do there.
        crossing = (small.cost - cheap.cost) / (cheap.usage - small.usage)
        reachable = cheap.cost + crossing * (cheap.usage - state.limit)
        if reachable - state.bound <= max(state.tolerance / 4, 100 * ROUNDING) * reachable:
            break
        top = high if high < inf else min(crossing, cheap.cost / (cheap.usage - state.limit) or inf)
        bottom = low or min(top, crossing) / FIRST_SPAN
        prices = np.sort(np.append(bottom * (top / bottom) ** (np.arange(1, batch) / batch), crossing))
        inside, at, bound = try_prices(state, prices)
        if bound == state.bound:
            best_price = float(prices[at])
        # The bound is concave in the price, so the limit is crossed next to its peak.
        while 0 <= at < len(prices) and low < prices[at] < high:
            found = state.offer(circuit.decode(inside, at))
            if found.usage > state.limit:
                cheap, low, at = found, float(prices[at]), at + 1
            else:
                small, high, at = found, float(prices[at]), at - 1
    if state.fits(small) and not state.fits(cheap):
        state.offer(blend(state, cheap, small))
    return Bracket(cheap, small, best_price)


def blend(state: Incumbent, cheap: Assignment, small: Assignment) -> Array:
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
