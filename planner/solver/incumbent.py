"""What a search knows so far: its best assignment, its bound, and when to stop."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from threading import Event
from time import monotonic
from typing import Self

from planner.solver.circuit import Circuit, exact_circuit
from planner.solver.graph import Array
from planner.solver.problem import Assignment, Problem

ROUNDING = 1e-12  # sums that differ by less than this share count as equal

# Effort is counted in additions, not read from a clock, so that results repeat. The rest is converted to that unit.
GATE_EFFORT = 1 << 14  # calling NumPy for one gate
TERM_EFFORT = 1 << 11  # visiting one term in Python
BASE_EFFORT = 1 << 30
PASSES_OF_EFFORT = 48  # allowed on top of the base, in passes over the circuit at one price

Progress = Callable[[float, float], object]  # is told the best cost and the bound


@dataclass
class Effort:
    deadline: float = inf  # on the monotonic clock
    stop: Event = field(default_factory=Event)
    left: float = BASE_EFFORT

    @property
    def spent(self) -> bool:
        return self.left <= 0 or monotonic() >= self.deadline or self.stop.is_set()


@dataclass
class Record:
    problem: Problem
    limit: float
    tolerance: float
    effort: Effort  # shared with the searches of subproblems
    best: Assignment | None = None
    bound: float = 0.0  # infinite once it is proven that nothing fits
    to_beat: float = inf  # the cost of a plan known from elsewhere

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
    def best_cost(self) -> float:
        return min(self.best.cost if self.best else inf, self.to_beat)

    @property
    def cutoff(self) -> float:
        """A bound this high ends the search."""
        return self.best_cost / (1 + self.tolerance)

    @property
    def finished(self) -> bool:
        return self.bound >= min(self.cutoff, self.best_cost * (1 - 100 * ROUNDING)) or self.effort.spent


@dataclass(kw_only=True)
class Incumbent(Record):
    """The record of a search by elimination."""

    circuit: Circuit

    @classmethod
    def start(cls, problem: Problem, limit: float, tolerance: float, effort: Effort) -> Self | None:
        """None if the graph is wide, or its usage varies over time."""
        if problem.spans is not None or (circuit := _circuit(problem)) is None:
            return None
        state = cls(problem, limit, tolerance, effort, circuit=circuit)
        effort.left += PASSES_OF_EFFORT * state.pass_effort(1)
        return state

    def subproblem(self, problem: Problem) -> "Incumbent | None":
        circuit = _circuit(problem)
        return Incumbent(problem, self.limit, self.tolerance, self.effort, circuit=circuit) if circuit else None

    def pass_effort(self, prices: int) -> int:
        circuit = self.circuit
        return prices * circuit.work + GATE_EFFORT * len(circuit.gates) + TERM_EFFORT * len(self.problem.scopes)

    def inside(self, priced: Array) -> list[Array]:
        """One pass over the circuit, with the entries that `Problem.priced` gives."""
        self.effort.left -= self.pass_effort(priced.shape[1])
        return self.circuit.inside(self.problem.tables(priced))


def _circuit(problem: Problem) -> Circuit | None:
    return exact_circuit(problem.sizes, problem.scopes, problem.table_of, problem.shapes, True)
