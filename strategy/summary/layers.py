"""A model's layers as its author numbered them, and each stage's share of them."""

from __future__ import annotations

import re
from collections import Counter
from itertools import pairwise

from strategy.graph import Graph
from strategy.plan import Plan

_NUMBERED = re.compile(r"(?:.*?\.)??\d+(?=\.|$)")


def layers_of(graph: Graph) -> dict[str, list[int]]:
    """By a name such as `model.layers.3`, the planned nodes from that layer's first up to the next layer's."""
    planned = graph.analysis.planned
    starts: dict[str, int] = {}
    stop = 0
    for position, index in enumerate(planned):
        if match := _NUMBERED.match(graph.nodes[index].name):
            starts.setdefault(match[0], position)
            stop = position + 1
    return {name: planned[a:b] for name, (a, b) in zip(starts, pairwise([*starts.values(), stop]), strict=True)}


def layers_by_stage(plan: Plan) -> list[float]:
    """A layer that is cut between stages counts on each by its share of the ops."""
    counts = [0.0] * len(plan.stages)
    for nodes in layers_of(plan.graph).values():
        for stage, count in Counter(map(plan.stage_of_node, nodes)).items():
            counts[stage] += count / len(nodes)
    return [round(count, 1) for count in counts]
