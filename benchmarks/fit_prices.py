"""Fits the constants of planner/cost/efficiencies.py to published timings, and prints them with their errors.

    python benchmarks/fit_prices.py PATH

PATH holds gemm.csv, attention.csv, collectives.csv and training_runs.csv. docs/prices.md says where they come from.
"""

import argparse
import csv
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

sys.path.insert(0, str(Path(__file__).parents[1]))

from mesh import GPU, Cluster, ProcessMesh
from planner.cost.efficiencies import KernelEfficiency, NetworkEfficiency
from planner.cost.links import link_of, stack_links
from planner.cost.prices import (
    COLLECTIVES,
    attention_seconds,
    collective_seconds,
    matmul_seconds,
    streaming_seconds,
    transfer_seconds,
)

Table = dict[str, NDArray[Any]]
Constants = TypeVar("Constants", KernelEfficiency, NetworkEfficiency)

GPUS = {"AMPERE": "a100-80gb", "HOPPER": "h100-80gb"}
# The advertised network of one node, by the table's `source`.
NODE_GBPS = {"aws-p4d": 400, "aws-p4de": 400, "aws-p5": 3200, "gcp-a3-high": 800, "gcp-a3-mega": 1600}
# Older software on fabrics whose successors are in the table too. They are reported, and left out of the fit.
SUPERSEDED_FABRICS = ("aws-p4d", "gcp-a3-high")
FIRST_KERNEL_GUESS = KernelEfficiency(4e-6, 0.8, 0.8, 100, 1000, 0.6, 1e5, 100, 0.8, sustained=1)
FIRST_NETWORK_GUESS = NetworkEfficiency(5e-6, 1e-6, 3e-5, 0.8, 0.9, 0.5, 0.5, 1.2)
LONG_SECONDS = 1e-4  # calls this long make up most of a training step


def read_table(path: Path) -> Table:
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    table = {}
    for name in rows[0]:
        column = np.array([row[name] or "nan" for row in rows])
        try:
            table[name] = column.astype(float)
        except ValueError:
            table[name] = column
    return table


def select(table: Table, keep: NDArray[np.bool_]) -> Table:
    return {name: column[keep] for name, column in table.items()}


def fit(
    start: Constants, names: str, predict: Callable[[Constants], Any], measured: NDArray[Any], weights: Any = 1
) -> Constants:
    """`start` with the named constants fitted, to three digits. Errors are relative, and outliers count linearly."""
    fields = names.split()

    def with_values(values: Any) -> Constants:
        return start._replace(**dict(zip(fields, values, strict=True)))

    result = least_squares(
        lambda logs: weights * np.log(predict(with_values(np.exp(logs))) / measured),
        np.log([getattr(start, name) for name in fields]),
        loss="soft_l1",
        f_scale=0.05,
    )
    return with_values([float(f"{value:.3g}") for value in np.exp(result.x)])


def predict_gemm(gpu: GPU, rows: Table, constants: KernelEfficiency) -> Any:
    return matmul_seconds(gpu, "bfloat16", 1, rows["m"], rows["n"], rows["k"], constants)


def predict_attention(gpu: GPU, rows: Table, constants: KernelEfficiency, work: float = 1) -> Any:
    """Causal attention; `work` is 2.5 for the backward pass."""
    tokens = rows["batch"] * rows["seq"]
    flops = 2 * tokens * rows["heads"] * rows["seq"] * rows["head_dim"]
    moved = 4 * tokens * (rows["heads"] + rows["kv_heads"]) * rows["head_dim"]
    return attention_seconds(gpu, "bfloat16", work * flops, tokens * rows["heads"], work * moved, constants)


def predict_training(gpu: GPU, runs: Table, constants: KernelEfficiency) -> Any:
    """The kernels of one data-parallel step of a GPT, with all communication hidden behind them."""
    tokens, hidden, ffn = runs["micro_batch"] * runs["seq"], runs["hidden"], runs["ffn"]
    forwards = np.where(runs["recompute"] == "full", 2, 1)

    def linear(inputs: Any, outputs: Any, forwards: Any) -> Any:
        shapes = ((tokens, outputs, inputs), (tokens, inputs, outputs), (inputs, outputs, tokens))
        forward, *backward = (matmul_seconds(gpu, "bfloat16", 1, m, n, k, constants) for m, n, k in shapes)
        return forwards * forward + sum(backward)

    def elementwise(width: Any, forwards: Any) -> Any:  # a backward kernel moves three tensors for a forward one's two
        return (forwards + 1.5) * streaming_seconds(gpu, 2 * tokens * width, constants)

    heads = runs | {"batch": runs["micro_batch"], "head_dim": hidden / runs["heads"]}
    layer = (
        sum(
            linear(*shape, forwards) for shape in ((hidden, 3 * hidden), (hidden, hidden), (hidden, ffn), (ffn, hidden))
        )
        + forwards * predict_attention(gpu, heads, constants)
        + predict_attention(gpu, heads, constants, work=2.5)
        + elementwise(2 * 2 * hidden + 2 * 3 * hidden + 2 * ffn, forwards)  # norms, residual sums, activation
    )
    head = linear(hidden, runs["vocab"], 1) + elementwise(2 * runs["vocab"], 1)
    return runs["global_batch"] / (runs["dp"] * runs["micro_batch"]) * (runs["layers"] * layer + head)


def simple_runs(runs: Table) -> Table:
    """Runs that are nearly all large products: wide models, short sequences, micro-batches that dwarf their gathers."""
    large = (runs["hidden"] >= 4096) & (runs["micro_batch"] * runs["seq"] >= 16384)
    return select(runs, (runs["stack"] == "fsdp") & (runs["dp"] == runs["gpus"]) & large & (runs["seq"] <= 2048))


def fit_kernels(name: str, gemm: Table, attention: Table, runs: Table) -> KernelEfficiency:
    gpu = GPU.preset(name)
    gemm, attention, runs = (select(table, table["gpu"] == name) for table in (gemm, attention, runs))
    # No table times elementwise kernels. The products that come nearest to the memory's peak stand in for them.
    moved = 2 * (gemm["m"] * gemm["n"] + gemm["k"] * (gemm["m"] + gemm["n"]))
    streaming = np.sort(moved / gemm["seconds"])[-5:].mean() / gpu.memory_bandwidth
    found = FIRST_KERNEL_GUESS._replace(streaming=round(float(streaming), 3))

    names = "launch_seconds matmul matmul_memory tile_overhead idle_outputs"
    found = fit(found, names, lambda trial: predict_gemm(gpu, gemm, trial), gemm["seconds"])
    report(f"GEMM, {gpu.name}", predict_gemm(gpu, gemm, found), gemm["seconds"])
    names = "attention row_overhead idle_rows"
    found = fit(found, names, lambda trial: predict_attention(gpu, attention, trial), attention["seconds"])
    report(f"attention, {gpu.name}", predict_attention(gpu, attention, found), attention["seconds"])
    found = fit(found, "sustained", lambda trial: predict_training(gpu, runs, trial), runs["step_seconds"])
    found = found._replace(sustained=min(found.sustained, 1.0))
    report(f"simple training runs, {gpu.name}", predict_training(gpu, runs, found), runs["step_seconds"])
    return found


def fit_network(rows: Table) -> NetworkEfficiency:
    links = []
    for source, gpu, ranks, nodes in zip(rows["source"], rows["gpu"], rows["ranks"], rows["nodes"], strict=True):
        cluster = Cluster.parse(f"{nodes:.0f}x{ranks / nodes:.0f}x{gpu}", internode_gbps=NODE_GBPS.get(source))
        links.append(link_of(cluster, ProcessMesh(range(cluster.device_count)), (0,)))
    link = stack_links(links)

    def predict(trial: NetworkEfficiency) -> Any:
        return np.select(
            [rows["collective"] == kind for kind in COLLECTIVES],
            [collective_seconds(kind, rows["bytes"], link, trial) for kind in COLLECTIVES],
            default=transfer_seconds(rows["bytes"], link, trial),
        )

    # Most rows are tiny messages, which take little of a step, so a row's weight grows with its size.
    weights = np.sqrt(np.clip(rows["bytes"] / 2**28, 2**-6, 1)) * ~np.isin(rows["source"], SUPERSEDED_FABRICS)
    found = fit(FIRST_NETWORK_GUESS, " ".join(NetworkEfficiency._fields), predict, rows["seconds"], weights)
    labels = np.where(rows["nodes"] == 1, rows["collective"] + ", one node", rows["source"] + ", two nodes")
    for label in sorted(set(labels), key=lambda label: label.split(", ")[::-1]):
        report(label, predict(found)[labels == label], rows["seconds"][labels == label])
    return found


def report(label: str, predicted: NDArray[Any], measured: NDArray[Any]) -> None:
    errors = np.abs(predicted / measured - 1)
    figures = (errors.mean(), np.median(errors), errors[measured >= LONG_SECONDS].mean())
    print(f"| {label} | {errors.size} | {' | '.join(f'{figure:.1%}' for figure in figures)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path, help="the folder of measurements")
    folder = parser.parse_args().path
    try:
        gemm, attention, collectives, runs = (
            read_table(folder / f"{name}.csv") for name in ("gemm", "attention", "collectives", "training_runs")
        )
    except OSError as error:
        parser.error(str(error))

    print("| measurement | rows | mean error | median | mean, calls of 100 µs or more |\n" + "| --- " * 5 + "|")
    kernels = {label: fit_kernels(name, gemm, attention, simple_runs(runs)) for label, name in GPUS.items()}
    network = fit_network(collectives)
    print()
    for label, constants in (*kernels.items(), ("NCCL", network)):
        print(f"{label} = {constants}")


if __name__ == "__main__":
    main()
