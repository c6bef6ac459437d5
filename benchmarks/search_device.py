"""Whole searches over given meshes of 3 and 4 dimensions, on each device.

python -m benchmarks.search_device

Each search has a fresh process, so the start of CUDA counts. The problems run at the same time, on a core each.
"""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from math import prod
from pathlib import Path
from time import perf_counter

import numpy as np

import planner
from benchmarks.timing import Row, print_table
from mesh import ProcessMesh

PROBLEMS = [("mlp", (2, 2, 2)), ("mlp", (2, 2, 2, 2)), ("llama-3-8b", (2, 2, 2))]
SECONDS = 15  # for one search


def mlp_graph(layers=8, width=4096):
    def loss(weights, batch):
        x = batch["x"]
        for weight in weights:
            x = np.tanh(x @ weight)
        return np.mean(x**2)

    weights = [planner.Spec((width, width), np.float32) for _ in range(layers)]
    return planner.trace(loss, weights, {"x": planner.Spec((8192, width), np.float32)})


def search(model, shape, device):
    graph = mlp_graph() if model == "mlp" else planner.load(model, batch=64, seq=4096)
    mesh = ProcessMesh(shape, range(prod(shape)))
    started = perf_counter()
    plan = planner.plan(graph, f"{prod(shape) // 8}x8xh100", mesh=mesh, device=device)
    return {"seconds": perf_counter() - started, "step": plan.prediction.step_seconds}


def in_fresh_process(*problem):
    command = [sys.executable, "-m", "benchmarks.search_device", json.dumps(problem)]
    try:
        output = subprocess.check_output(command, cwd=Path(__file__).parent.parent, timeout=SECONDS)
    except subprocess.SubprocessError as error:
        print(error, flush=True)
        return None
    print(problem, output.decode().strip(), flush=True)
    return json.loads(output)


def compare(problem):
    # The first search on the GPU leaves its kernel in the cache, as for any user's second search.
    results = {device: in_fresh_process(*problem, device) for device in ("cuda", "cpu", "auto", "cuda")}
    auto = results.pop("auto")
    name = f"search {problem[0]} on {'x'.join(map(str, problem[1]))}, device auto"
    return [
        Row(name, auto["seconds"], f"device {device}", peer and peer["seconds"], _note(auto, peer))
        for device, peer in results.items()
        if auto
    ]


def _note(auto, peer):
    if peer is None:
        return f"no plan in {SECONDS} s"
    return "the same step time" if np.isclose(auto["step"], peer["step"], rtol=1e-6) else "ANOTHER STEP TIME"


def measure() -> list[Row]:
    with ThreadPoolExecutor(len(PROBLEMS)) as threads:
        return [row for rows in threads.map(compare, PROBLEMS) for row in rows]


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(search(*json.loads(sys.argv[1]))))
    else:
        print_table(measure())
