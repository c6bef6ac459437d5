"""Calibrates this GPU, then compares predicted with measured step time and peak memory. Needs about 60 GiB.

python -m benchmarks.predictions

In each row "ours" is the measured time and the peer is the prediction. None of these models is a calibration probe.
"""

import statistics
from dataclasses import replace
from time import perf_counter

import planner
from benchmarks.timing import Row, print_table
from cuda_kernels import Backend, open_backend
from mesh import Cluster, NodeGroup
from planner.cost.simulator import simulate
from planner.measure.calibration import calibrate
from planner.measure.meters import memory_gauge
from planner.measure.rehearsal import rehearse, with_gpu
from planner.measure.stand_ins import Noise
from strategy.graph import BFLOAT16

TRAINED = (("gpt2", 16, 1024), ("llama-3.2-1b", 4, 4096))
REHEARSED = "llama-3-8b", 128, 4096, {"zero": 3}
STEPS = 7


def row(name: str, seconds: float, predicted_seconds: float, peak: int, predicted_peak: int, more: str = "") -> Row:
    memory = f"peak {peak / 2**30:.2f} GiB, predicted {predicted_peak / peak - 1:+.1%}"
    return Row(
        name, seconds, "predicted", predicted_seconds, f"time {predicted_seconds / seconds - 1:+.1%}; {memory}{more}"
    )


def trained(name: str, batch: int, seq: int, cluster: Cluster, backend: Backend) -> Row:
    model, noise = planner.open_model(name), Noise(backend)
    graph = model.graph(batch=batch, seq=seq)
    plan = planner.estimate(graph, cluster, dp=1, micro_batch=batch, device="cpu")
    shapes = {key: graph.tensors[index].shape for key, index in graph.parameters.items()}
    params = {
        key: noise(shape, BFLOAT16, float(len(shape) == 1 and "bias" not in key)) for key, shape in shapes.items()
    }
    tokens = model.batches(graph)(0)
    with memory_gauge(backend) as usage:
        trainer = planner.Trainer(plan, params, lr=1e-5, backends={0: backend})
        for _ in range(2):
            trainer.step(tokens)
    times = []
    for _ in range(STEPS):
        started = perf_counter()
        trainer.step(tokens)
        backend.synchronize()
        times.append(perf_counter() - started)
    seconds = statistics.median(times)
    data_sheet = replace(plan, cluster=with_gpu(cluster, replace(cluster.groups[0].gpu, calibration={})))
    more = f"; time without calibration {simulate(data_sheet).step_seconds / seconds - 1:+.1%}"
    return row(f"{name} {batch}x{seq}", seconds, plan.step_seconds, usage.peak, plan.peak_bytes, more)


def rehearsed(name: str, batch: int, seq: int, recipe: dict[str, int], cluster: Cluster, device: str) -> Row:
    large = Cluster([NodeGroup(cluster.groups[0].gpu, 8, 8)])
    (one,) = rehearse(
        planner.estimate(planner.load(name, batch=batch, seq=seq), large, device="cpu", **recipe), device=device
    )
    figures = one.seconds, one.predicted_seconds, one.peak_bytes, one.predicted_peak_bytes
    return row(f"{name} {batch}x{seq}, 1 rank of 64", *figures)


def measure() -> list[Row]:
    backend, started = open_backend("cuda"), perf_counter()
    cluster, agreements = calibrate("cuda")
    rows = [
        Row("calibrate", perf_counter() - started, note=f"errors {' '.join(f'{a.mean_error:.0%}' for a in agreements)}")
    ]
    print(cluster.to_toml(), *agreements, sep="\n", flush=True)
    jobs = [(trained, (*job, cluster, backend)) for job in TRAINED] + [(rehearsed, (*REHEARSED, cluster, "cuda"))]
    for job, arguments in jobs:
        backend.xp.get_default_memory_pool().free_all_blocks()
        rows.append(job(*arguments))
        print_table(rows[-1:])
    return rows


if __name__ == "__main__":
    print_table(measure())
