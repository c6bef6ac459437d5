"""Minimise the cost of a graph of choices under one memory limit. `docs/solver.md` describes the method."""

from planner.solver.graph import CostGraph
from planner.solver.screening import minimum_cost
from planner.solver.search import Solution, UndecidedError, least_usage, solve

__all__ = ["CostGraph", "Solution", "UndecidedError", "least_usage", "minimum_cost", "solve"]
