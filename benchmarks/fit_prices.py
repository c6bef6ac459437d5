"""Fits the constants of planner/cost/efficiencies.py to published timings, and prints them with their errors.

    python benchmarks/fit_prices.py PATH

PATH holds gemm.csv, attention.csv and collectives.csv. docs/prices.md says where they come from.
"""

import argparse
import csv
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray

sys.path.insert(0, str(Path(__file__).parents[1]))

from mesh import GPU, Cluster, ProcessMesh
from planner.cost import efficiencies
from planner.cost.fitting import fit
from planner.cost.links import link_of, stack_links
from planner.cost.prices import (
    COLLECTIVES,
    attention_seconds,
    collective_seconds,
    matmul_seconds,
    transfer_seconds,
)

Table = dict[str, NDArray[Any]]

# The advertised network of one node, by the table's `source`.
NODE_GBPS = {"aws-p4d": 400, "aws-p4de": 400, "aws-p5": 3200, "gcp-a3-high": 800, "gcp-a3-mega": 1600}
# Older software on fabrics whose successors are in the table too. They are reported, and left out of the fit.
SUPERSEDED_FABRICS = ("aws-p4d", "gcp-a3-high")
GEMM_GUESS = {"launch_seconds": 4e-6, "matmul": 0.8, "matmul_memory": 0.8, "tile_overhead": 100, "idle_outputs": 1000}
ATTENTION_GUESS = {"attention": 0.6, "score_overhead": 100, "row_overhead": 1e5, "idle_rows": 100}
NETWORK_GUESS = {
    "launch_seconds": 5e-6,
    "link_hop_seconds": 1e-6,
    "network_hop_seconds": 3e-5,
    "link": 0.8,
    "network": 0.9,
    "own_piece": 0.5,
    "pipeline_fill": 0.5,
    "switch_speedup": 1.2,
}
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


def predict_gemm(gpu: GPU, rows: Table) -> Any:
    return matmul_seconds(gpu, "bfloat16", 1, rows["m"], rows["n"], rows["k"])


def predict_attention(gpu: GPU, rows: Table) -> Any:
    """Causal attention, forward."""
    queries = rows["batch"] * rows["seq"] * rows["heads"]
    scores, moved = queries * rows["seq"] / 2, 4 * queries * (1 + rows["kv_heads"] / rows["heads"]) * rows["head_dim"]
    return attention_seconds(gpu, "bfloat16", 4 * scores * rows["head_dim"], queries, moved, scores)


def fit_kernels(name: str, gemm: Table, attention: Table, known: dict[str, float]) -> dict[str, float]:
    """`known` constants are taken as they are."""
    gpu = GPU.preset(name)
    gemm, attention = (select(table, table["gpu"] == name) for table in (gemm, attention))
    # No table times elementwise kernels. The products that come nearest to the memory's peak stand in for them.
    moved = 2 * (gemm["m"] * gemm["n"] + gemm["k"] * (gemm["m"] + gemm["n"]))
    streaming = np.sort(moved / gemm["seconds"])[-5:].mean() / gpu.memory_bandwidth
    found = known | {"streaming": round(float(streaming), 3)}

    def fit_to(label: str, rows: Table, predict: Callable[[GPU, Table], Any], guess: dict[str, float]) -> None:
        def predicted(trial: dict[str, float]) -> Any:
            return predict(replace(gpu, calibration=found | trial | {"sustained": 1}), rows)

        found.update(fit({key: guess[key] for key in guess if key not in known}, predicted, rows["seconds"]))
        report(f"{label}, {gpu.name}", predicted({}), rows["seconds"])

    fit_to("GEMM", gemm, predict_gemm, GEMM_GUESS)
    fit_to("attention", attention, predict_attention, ATTENTION_GUESS)
    return found


def fit_network(rows: Table) -> dict[str, float]:
    links = []
    for source, gpu, ranks, nodes in zip(rows["source"], rows["gpu"], rows["ranks"], rows["nodes"], strict=True):
        cluster = Cluster.parse(f"{nodes:.0f}x{ranks / nodes:.0f}x{gpu}", internode_gbps=NODE_GBPS.get(source))
        links.append(link_of(cluster, ProcessMesh(range(cluster.device_count)), (0,)))
    link = stack_links(links)

    def predict(trial: dict[str, float]) -> Any:
        with patch.object(efficiencies, "NCCL", efficiencies.NCCL._replace(**trial)):
            return np.select(
                [rows["collective"] == kind for kind in COLLECTIVES],
                [collective_seconds(kind, rows["bytes"], link) for kind in COLLECTIVES],
                default=transfer_seconds(rows["bytes"], link),
            )

    # Most rows are tiny messages, which take little of a step, so a row's weight grows with its size.
    weights = np.sqrt(np.clip(rows["bytes"] / 2**28, 2**-6, 1)) * ~np.isin(rows["source"], SUPERSEDED_FABRICS)
    found = fit(NETWORK_GUESS, predict, rows["seconds"], weights)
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
        gemm, attention, collectives = (
            read_table(folder / f"{name}.csv") for name in ("gemm", "attention", "collectives")
        )
    except OSError as error:
        parser.error(str(error))

    print("| measurement | rows | mean error | median | mean, calls of 100 µs or more |\n" + "| --- " * 5 + "|")
    hopper = fit_kernels("h100-80gb", gemm, attention, {})
    # The A100's rows have one head width, so its softmax is taken to cost the same cycles at half the arithmetic rate.
    ampere = fit_kernels("a100-80gb", gemm, attention, {"score_overhead": hopper["score_overhead"] / 2})
    network = fit_network(collectives)
    print()
    for label, constants in (("AMPERE", ampere), ("HOPPER", hopper), ("NCCL", network)):
        print(f"{label} = {constants}")


if __name__ == "__main__":
    main()
