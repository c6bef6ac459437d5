"""Small random cost graphs, and brute force over them."""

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


def random_graph(random, shape, *, ties=False, forbidden=0.1):
    """With `ties`, costs are a few small integers and tables of one shape are often the same objects."""
    structure = SHAPES[shape](int(random.integers(1 << 30)))
    sizes = {node: int(random.choice([3, 3, 3, 2] if ties else [1, 2, 3, 4, 4])) for node in structure}
    shared = {}

    def tables(*nodes):
        size = tuple(sizes[node] for node in nodes)
        if not ties or size not in shared or random.random() < 0.2:
            cost = random.integers(0, 4, size) * 0.1 if ties else random.random(size)
            cost[random.random(size) < forbidden] = np.inf
            usage = random.integers(0, 4 if ties else 1000, size) * 2.0**20
            cost.flags.writeable = usage.flags.writeable = False
            shared[size] = cost, usage if random.random() < 0.8 else None
        return shared[size]

    graph = CostGraph()
    for node in structure:
        graph.add_node(node, *tables(node))
    for ends in structure.edges:
        ends = ends[:: random.choice([1, -1])]
        graph.add_edge(*ends, *tables(*ends))
    return graph


def enumerate_all(graph):
    """The cost and the usage of every assignment, each with an axis per node."""
    structure = graph.graph
    grid = np.indices([len(cost) for _, cost in structure.nodes(data="cost")])
    choices = dict(zip(structure, grid, strict=True))
    terms = [((node,), data) for node, data in structure.nodes(data=True)]
    terms += [(data["ends"], data) for _, _, data in structure.edges(data=True)]
    costs, usages = 0, np.zeros(grid.shape[1:])
    for nodes, data in terms:
        cell = tuple(choices[node] for node in nodes)
        costs = costs + data["cost"][cell]
        usages += 0 if data["usage"] is None else data["usage"][cell]
    return costs, usages
