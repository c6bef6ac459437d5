"""Wall time and peak memory of the whole `meshplan plan` command, each run in a fresh process.

python -m benchmarks.planning [--highs]
"""

import argparse
import json
import os
import subprocess
import sys
from statistics import median
from time import perf_counter

JOBS = [
    ("llama-3-8b", "8xh100", 64, 8192),
    ("llama-3-8b", "8x8xh100", 512, 8192),
    ("llama-3-70b", "32x8xh100", 1024, 4096),
    ("mixtral-8x7b", "32x8xh100", 1024, 4096),
    ("llama-3-405b", "2048x8xh100", 2048, 8192),
    ("gpt2", "4xl40s", 64, 1024),
    ("qwen3-8b", "5x8xa100-80gb", 200, 16384),
    ("gpt-3-175b", "128x8xa100-80gb", 1536, 2048),
    ("llama-3-70b", "4x8xh100+4x8xa100-80gb", 256, 4096),
    ("llama-3-405b", "20480x8xh100", 20480, 8192),
]


def run(model, cluster, batch, seq):
    command = [sys.executable, "-m", "planner", "plan", model, "--cluster", cluster, f"--batch={batch}", f"--seq={seq}"]
    started = perf_counter()
    with subprocess.Popen([*command, "--json", "--device=cpu"], stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return perf_counter() - started, usage.ru_maxrss / 2**10, json.loads(output)


def against_highs():
    """Llama-3-8B on an 8x8 mesh, under a limit that binds. Our time includes finding the elimination order."""
    import planner
    from benchmarks.solver_ilp import solve_ilp
    from benchmarks.stage_graph import stage_graph
    from mesh import ProcessMesh
    from planner.solver import solve

    model = planner.load("llama-3-8b", batch=512, seq=8192)
    graph = stage_graph(model, "8x8xh100", ProcessMesh([8, 8], range(64)), micro_batch=64)
    limit = 45 * 2**30
    for name, solver in (("meshplan", solve), ("HiGHS", lambda *problem: solve_ilp(*problem, seconds=600))):
        started = perf_counter()
        solution = solver(graph, limit)
        print(f"{name}: {perf_counter() - started:.3f} s, cost {solution.cost:.6f}, bound {solution.lower_bound:.6f}")
    print(f"{len(graph.graph)} nodes; without the limit the best plan takes {solve(graph).usage / 2**30:.1f} GiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--highs", action="store_true", help="compare the solver with HiGHS on a model's cost graph")
    if parser.parse_args().highs:
        against_highs()
        return
    print(
        "| model | cluster | batch × sequence | seconds | MiB | devices | predicted MFU | gap |\n" + "| --- " * 8 + "|"
    )
    for model, cluster, batch, seq in JOBS:
        seconds, sizes, (plan, *_) = zip(*(run(model, cluster, batch, seq) for _ in range(3)), strict=True)
        print(
            f"| {model} | {cluster} | {batch} × {seq} | {median(seconds):.2f} | {max(sizes):.0f} | {plan['devices']} "
            f"| {plan['mfu']:.0%} | {plan['gap']:.2%} |"
        )


if __name__ == "__main__":
    main()
