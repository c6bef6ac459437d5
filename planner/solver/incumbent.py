"""What a search knows so far: its best assignment, its bound, and when to stop."""

from dataclasses import dataclass
from math import inf
from time import monotonic

from planner.solver.graph import Array
from planner.solver.problem import Assignment, Problem

ROUNDING = 1e-12  # sums that differ by less than this share count as equal


@dataclass
class Incumbent:
    problem: Problem
    limit: float
    tolerance: float
    deadline: float  # on the monotonic clock
    best: Assignment | None = None
    bound: float = 0.0  # infinite once it is proven that nothing fits

    def offer(self, choices: Array) -> Assignment:
        """Price `choices`, and keep them if they fit and are cheaper, or as cheap and smaller."""
        found = self.problem.evaluate(choices)
        if self.fits(found):
            best = self.best or found
            tied = abs(found.cost - best.cost) <= ROUNDING * best.cost
            if self.best is None or (found.usage < best.usage if tied else found.cost < best.cost):
                self.best = found
        return found

    def fits(self, assignment: Assignment) -> bool:
        return assignment.cost < inf and assignment.usage <= self.limit

    def prove(self, bound: float) -> None:
        self.bound = max(self.bound, bound)

    @property
    def cutoff(self) -> float:
        """A bound this high ends the search."""
        return self.best.cost / (1 + self.tolerance) if self.best else inf

    @property
    def out_of_time(self) -> bool:
        return monotonic() >= self.deadline

    @property
    def finished(self) -> bool:
        return self.bound >= self.cutoff * (1 - 100 * ROUNDING) or self.out_of_time
