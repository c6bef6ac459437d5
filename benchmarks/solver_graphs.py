"""Synthetic cost graphs with the shape, the ties and the orders of magnitude of a transformer's."""

from functools import cache
from itertools import product
from math import prod

import numpy as np

from planner.solver import CostGraph, least_usage, solve
from planner.solver.graph import Array

FLOPS, FAST_LINK, SLOW_LINK, MEMORY_BANDWIDTH, LATENCY = 6e14, 3.5e11, 4.5e10, 2.5e12, 2e-5
TOKENS, HIDDEN, KEYS, MLP, VOCABULARY = 64 * 8192, 4096, 1024, 14336, 128256

# On each mesh axis a tensor is Replicated, Partial, or split by batch, sequence or hidden size.
LAYOUTS = "RPbsh"
# What an op may do with one mesh axis: the layout that it then reads, and the one that it writes.
OPS = {
    "tensor": ("RR", "PP", "bb", "ss", "hh"),
    "linear": ("RR", "bb", "ss", "Rh", "hP"),
    "attention": ("RR", "bb", "ss", "hh"),
    "norm": ("RR", "bb", "ss"),
}
# Bytes per parameter that stay whole, bytes that are sharded, and passes of the weight over the links.
ZERO_LEVELS = np.array([(16, 0, 2.0), (4, 12, 2.1), (2, 14, 2.4), (0, 16, 3.2), (8, 8, 2.05), (1, 15, 2.9)])


class Transformer:
    """Decoder layers of Llama-3-8B's sizes. Equal tables are one object. The last mesh axis is the fast one."""

    def __init__(self, layers: int, mesh: tuple[int, ...] = (8, 8), tied: bool = False) -> None:
        self.mesh, self.graph = mesh, CostGraph()
        self.links = [SLOW_LINK] * (len(mesh) - 1) + [FAST_LINK]
        self.kinds: list[str] = []
        self._op_tables = cache(self._price_op)
        self._reshard = cache(self._price_edge)
        self._storage = cache(self._price_zero)
        embedding = stream = self._op("linear", [], HIDDEN, HIDDEN, weight=VOCABULARY * HIDDEN)
        for _ in range(layers):
            stream = self._op("tensor", [stream], HIDDEN)
            normed = self._op("tensor", [self._op("norm", [stream], HIDDEN, weight=HIDDEN)], HIDDEN)
            heads = [self._linear(normed, HIDDEN, width) for width in (HIDDEN, KEYS, KEYS)]
            attended = self._linear(self._op("attention", heads, HIDDEN, 8192), HIDDEN, HIDDEN)
            stream = self._op("tensor", [self._op("tensor", [stream, attended], HIDDEN)], HIDDEN)
            normed = self._op("tensor", [self._op("norm", [stream], HIDDEN, weight=HIDDEN)], HIDDEN)
            gate, up = self._linear(normed, HIDDEN, MLP), self._linear(normed, HIDDEN, MLP)
            gated = self._op("attention", [self._op("attention", [gate], MLP, 1), up], MLP, 1)
            stream = self._op("tensor", [stream, self._linear(gated, MLP, HIDDEN)], HIDDEN)
        head = self._linear(self._op("norm", [stream], HIDDEN, weight=HIDDEN), HIDDEN, VOCABULARY)
        if tied:
            self.graph.add_edge(embedding, head, self._reshard("linear", "linear", HIDDEN) / 100)

    def _linear(self, source: int, width: int, outputs: int) -> int:
        return self._op("linear", [source], width, outputs, weight=width * outputs)

    def _op(self, kind: str, inputs: list[int], width: int, depth: int = 0, weight: int = 0) -> int:
        node = len(self.kinds)
        self.kinds.append(kind)
        self.graph.add_node(node, *self._op_tables(kind, width, depth))
        for source in inputs:
            self.graph.add_edge(source, node, self._reshard(self.kinds[source], kind, width))
        if weight:
            free, *tables = self._storage(kind, weight)
            self.graph.add_node(("weight", node), free)
            self.graph.add_edge(("weight", node), node, *tables)
        return node

    def _choices(self, kind: str) -> list[tuple[str, ...]]:
        return list(product(OPS[kind], repeat=len(self.mesh)))

    def _ways(self, kind: str, splits: str) -> Array:
        """For each choice, the devices on the axes whose use is one of `splits`."""
        return np.array(
            [prod(n for n, use in zip(self.mesh, uses, strict=True) if use in splits) for uses in self._choices(kind)]
        )

    def _price_op(self, kind: str, width: int, depth: int) -> tuple[Array, Array]:
        read = 2 * TOKENS * width / self._ways(kind, "bb ss hh hP")
        if kind == "tensor":
            return read / MEMORY_BANDWIDTH, np.zeros_like(read)
        flops = 6 * TOKENS * width * depth / self._ways(kind, "bb ss hh hP Rh")
        return flops / FLOPS + 4 * read / MEMORY_BANDWIDTH, np.ceil(read / 8)

    def _price_edge(self, source: str, target: str, width: int) -> Array:
        written = np.array([[LAYOUTS.index(use[1]) for use in uses] for uses in self._choices(source)])[:, None]
        read = np.array([[LAYOUTS.index(use[0]) for use in uses] for uses in self._choices(target)])[None]
        mesh, partial, split = np.array(self.mesh), LAYOUTS.index("P"), LAYOUTS.index("b")
        local = 2 * TOKENS * width / np.where((written >= split) & (read >= split), mesh, 1).prod(-1, keepdims=True)
        local = local / np.where((written >= split) != (read >= split), mesh, 1).prod(-1, keepdims=True) ** 0.5
        seconds = (written != read) * (LATENCY + 2 * local * (mesh - 1) / mesh / self.links)
        table: Array = np.where((read == partial) & (written != partial), np.inf, seconds).sum(-1)
        return table

    def _price_zero(self, kind: str, weight: int) -> tuple[Array, Array, Array]:
        local, copies = weight / self._ways(kind, "Rh hP"), self._ways(kind, "bb ss RR")
        whole, sharded, passes = ZERO_LEVELS.T[:, :, None]
        seconds = passes * (LATENCY + 2 * local / SLOW_LINK) * (copies - 1) / copies
        return np.zeros(len(ZERO_LEVELS)), seconds, np.ceil(local * (whole + sharded / copies))


def unrolled(steps: int, choices: int = 25, seed: int = 0) -> CostGraph:
    """A chain of equal steps that all read one weight."""
    random = np.random.default_rng(seed)
    usage = random.integers(1, 1000, choices) * 1e6
    cost = 1e-3 + 1e5 / usage * random.uniform(0.5, 1.5, choices)
    link, read = random.random((2, choices, choices)) * 1e-3 * (1 - np.eye(choices))
    graph = CostGraph()
    graph.add_node("weight", cost, usage)
    for step in range(steps):
        graph.add_node(step, cost, usage)
        graph.add_edge("weight", step, read)
        if step:
            graph.add_edge(step - 1, step, link)
    return graph


def binding_limit(graph: CostGraph, share: float) -> float:
    """The limit that lies `share` of the way from the least usage to that of the cheapest plan."""
    least, cheapest = least_usage(graph), solve(graph)
    assert cheapest is not None
    return least + share * (cheapest.usage - least)
