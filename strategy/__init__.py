"""How a model is split: graphs, layouts, plans and the programs that they lower to."""

from strategy.graph import Graph
from strategy.layout import Layout
from strategy.placements import Partial, Placement, Replicate, Shard
from strategy.plan import Plan, Recipe
from strategy.recompute import Recompute
from strategy.schedule import Schedule
from strategy.strategy import Strategy

__all__ = [
    "Graph",
    "Layout",
    "Partial",
    "Placement",
    "Plan",
    "Recipe",
    "Recompute",
    "Replicate",
    "Schedule",
    "Shard",
    "Strategy",
]
