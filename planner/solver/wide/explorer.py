"""What one thread does: raise the bound, make a plan from where the relaxation stands, and cross it with the best."""

from itertools import count
from time import monotonic

import numpy as np

from planner.solver.wide.descent import FADED, Descent
from planner.solver.wide.landscape import Landscape
from planner.solver.wide.relaxation import Relaxation

TURNS = 16  # of the relaxation before each plan, while its bound still rises
SETTLED_TURNS = 4
TURNS_SHARE = 0.2  # of the time left, at most, so that a plan can still follow
RISING = 1e-3  # the share of the gap that so many turns must close
HASTY_GROWTH = 4.0  # of fines, for the first plan
RENEWAL = 64  # plans after which the watched times are chosen anew


def explore(land: Landscape, seed: int) -> None:
    random, record = np.random.default_rng(seed), land.record
    relaxation = Relaxation(land, land.nodes[:: -1 if seed % 2 else 1].copy())
    turns = TURNS
    for plans in count():
        before, now = relaxation.bound, monotonic()
        for _ in range(turns):
            if record.finished:
                return
            relaxation.turn()
            if monotonic() - now > TURNS_SHARE * (record.effort.deadline - now):
                break
        gap = min(land.best_cost - before, relaxation.scale)
        turns = TURNS if relaxation.bound - before > RISING * gap else SETTLED_TURNS
        if plans < 4 or not plans % RENEWAL:
            descent = Descent(land, relaxation, random)
        best = land.best
        if not plans:
            found = descent.repaired(relaxation.piece.choices, FADED, HASTY_GROWTH)
        elif best is not None and plans % 3 == 0:
            found = descent.repaired(best, random.uniform(FADED, 1.2))
        else:
            found = descent.repaired(relaxation.piece.choices, 1.0)
        if found is not None:
            land.offer(found := descent.filled(found))
            if best is not None:
                land.offer(descent.filled(best, 0, donor=found))
                land.offer(descent.filled(found, 0, donor=best))
