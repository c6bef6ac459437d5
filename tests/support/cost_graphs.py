"""Small random cost graphs, and brute force over them."""

from math import inf

import networkx as nx
import numpy as np

from planner.solver import CostGraph

SHAPES = {
    "chain": lambda seed: nx.path_graph(8),
    "cycle": lambda seed: nx.cycle_graph(8),
    "star": lambda seed: nx.star_graph(7),
    "wheel": lambda seed: nx.wheel_graph(7),
    "clique": lambda seed: nx.complete_graph(6),
    "parts": lambda seed: nx.disjoint_union_all([nx.cycle_graph(3), nx.path_graph(3), nx.empty_graph(2)]),
    "random": lambda seed: nx.gnp_random_graph(8, 0.4, seed=seed),
}


def random_graph(random, shape, *, ties=False, forbidden=0.1, timed=False, forcing=0.0):
    """With `ties`, costs are a few small integers and tables of one shape are often the same objects.

    With `timed`, most nodes have intervals. A share `forcing` of the edges allow one entry in each row.
    """
    structure = SHAPES[shape](int(random.integers(1 << 30)))
    sizes = {node: int(random.choice([3, 3, 3, 2] if ties else [1, 2, 3, 4, 4])) for node in structure}
    shared = {}

    def tables(*nodes):
        size = tuple(sizes[node] for node in nodes)
        if not ties or size not in shared or random.random() < 0.2:
            cost = random.integers(0, 4, size) * 0.1 if ties else random.random(size)
            cost[random.random(size) < forbidden] = np.inf
            if forcing and len(size) == 2 and random.random() < forcing:
                cost[np.arange(size[1]) != random.integers(size[1], size=(size[0], 1))] = np.inf
            usage = random.integers(0, 4 if ties else 1000, size) * 2.0**20
            cost.flags.writeable = usage.flags.writeable = False
            shared[size] = cost, usage if random.random() < 0.8 else None
        return shared[size]

    graph = CostGraph()
    for node in structure:
        has_interval = timed and random.random() < 0.9
        interval = ((lo := int(random.integers(8))), lo + int(random.integers(6))) if has_interval else None
        graph.add_node(node, *tables(node), interval)
    for ends in structure.edges:
        ends = ends[:: random.choice([1, -1])]
        graph.add_edge(*ends, *tables(*ends)[: 1 if timed and len(graph.intervals) % 2 else 2])
    return graph


def enumerate_all(graph):
    """The cost and the peak usage of every assignment, each with an axis per node."""
    structure = graph.graph
    grid = np.indices([len(cost) for _, cost in structure.nodes(data="cost")])
    choices = dict(zip(structure, grid, strict=True))
    terms = [((node,), data) for node, data in structure.nodes(data=True)]
    terms += [(data["ends"], data) for _, _, data in structure.edges(data=True)]
    times = [t for lo, hi in graph.intervals.values() for t in range(lo, hi)] or [0]
    times = np.arange(min(times), max(times) + 1)
    costs, usages = 0, np.zeros((*grid.shape[1:], len(times)))
    for nodes, data in terms:
        cell = tuple(choices[node] for node in nodes)
        costs = costs + data["cost"][cell]
        lo, hi = graph.intervals.get(nodes[0], (-inf, inf)) if len(nodes) == 1 else (-inf, inf)
        usages += 0 if data["usage"] is None else data["usage"][cell][..., None] * ((lo <= times) & (times < hi))
    return costs, usages.max(-1)


def limits_to_try(costs, usages, random):
    """No limit, one just too small, the tightest, and some at and between the usages that occur."""
    possible = usages[costs < inf]
    if not possible.size:
        return [None, usages.max()]
    loosest = possible[costs[costs < inf].argmin()]
    return [
        None,
        possible.min() - 1,
        possible.min(),
        random.choice(possible),
        *random.uniform(possible.min(), loosest, 3),
    ]


def cases(shape, seeds, **options):
    """Graphs and limits, each with its optimum, which is inf if nothing fits."""
    for seed in range(seeds):
        random = np.random.default_rng(seed)
        graph = random_graph(random, shape, ties=seed % 2, **options)
        costs, usages = enumerate_all(graph)
        for limit in limits_to_try(costs, usages, random):
            yield graph, limit, costs[usages <= (inf if limit is None else limit)].min(initial=inf)


def assert_sound(graph, limit, optimum, solution):
    if optimum == inf:
        assert solution is None
        return
    assert graph.evaluate(solution.choices) == (solution.cost, solution.usage)
    assert limit is None or solution.usage <= limit
    assert solution.lower_bound <= optimum * (1 + 1e-11)
    assert solution.cost < inf
