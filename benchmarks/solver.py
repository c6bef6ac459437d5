"""Time the solver on synthetic cost graphs, and HiGHS on the same: `python -m benchmarks.solver [--highs]`."""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.solver_graphs import Transformer, binding_limit, unrolled
from benchmarks.solver_ilp import solve_ilp
from benchmarks.timing import host_seconds
from planner.solver import CostGraph, minimum_cost, solve

SHARES = (0.001, 0.01, 0.03, 0.1, 0.3, 0.6, 0.9)  # of the way from the least usage to that of the cheapest plan
GRAPHS: dict[str, Callable[[], CostGraph]] = {
    "4 layers, 25 choices": lambda: Transformer(4).graph,
    "32 layers, 25 choices": lambda: Transformer(32).graph,
    "128 layers, 25 choices": lambda: Transformer(128).graph,
    "1,024 layers, 25 choices": lambda: Transformer(1024).graph,
    "32 layers, 125 choices": lambda: Transformer(32, (8, 2, 4)).graph,
    "a hub and 500 steps": lambda: unrolled(500),
}


def time_solve() -> None:
    print(f"{'solve':26}{'nodes':>7}{'first call':>12}{'no limit':>12}{'median limit':>14}{'worst':>12}{'gap':>8}")
    for name, build in GRAPHS.items():
        graph = build()
        start = time.process_time()
        solve(graph)
        first, free = time.process_time() - start, host_seconds(partial(solve, graph))
        calls = [partial(solve, graph, binding_limit(graph, share)) for share in SHARES]
        seconds = [host_seconds(call) for call in calls]
        gap = max(solution.cost / solution.lower_bound - 1 for call in calls if (solution := call()))
        times = f"{_ms(first):>12}{_ms(free):>12}{_ms(float(np.median(seconds))):>14}{_ms(max(seconds)):>12}"
        print(f"{name:26}{len(graph.graph):7}{times}{gap:8.2%}", flush=True)


def time_screening() -> None:
    listing = Transformer(1).graph.listing()
    print(f"\nminimum_cost, {len(listing.keys)} nodes of up to 25 choices")
    for batch in (1, 32, 256, 2048):
        scales = np.linspace(1, 2, batch, dtype=np.float32)
        tables = [cost.astype(np.float32)[..., None] * scales for cost, _ in listing.tables]
        graph = CostGraph()
        for (node, *other), table in zip(listing.scopes, listing.table_of, strict=True):
            if other:
                graph.add_edge(node, other[0], tables[table])
            else:
                graph.add_node(node, tables[table])
        print(f"batch {batch:5}{_ms(host_seconds(partial(minimum_cost, graph))):>12}")


def compare_with_highs(layers: int, share: float, seconds: float) -> None:
    graph = Transformer(layers).graph
    limit = binding_limit(graph, share)
    ours, our_seconds = solve(graph, limit), host_seconds(partial(solve, graph, limit))
    assert ours is not None
    print(f"\n{layers} layers, limit at {share:.0%}")
    print(f"solve {_ms(our_seconds):>14}  cost {ours.cost:.5f}  bound {ours.lower_bound:.5f}", flush=True)
    start = time.process_time()
    try:
        theirs = solve_ilp(graph, limit, seconds=seconds)
        outcome = f"cost {theirs.cost:.5f}  bound {theirs.lower_bound:.5f}" if theirs else "infeasible"
    except TimeoutError:
        outcome = "no plan"
    their_seconds = time.process_time() - start
    print(f"HiGHS {_ms(their_seconds):>14}  {outcome}  {their_seconds / our_seconds:.0f}x as long", flush=True)


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--highs", action="store_true", help="compare with HiGHS instead, which takes minutes")
    parser.add_argument("--seconds", type=float, default=120, help="HiGHS's time limit on each graph")
    arguments = parser.parse_args()
    if arguments.highs:
        for layers, share in ((4, 0.1), (32, 0.3), (32, 0.1)):
            compare_with_highs(layers, share, arguments.seconds)
    else:
        time_solve()
        time_screening()


if __name__ == "__main__":
    main()
