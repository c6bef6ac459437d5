"""Fits the constants that only whole training runs can show, and cross-validates them by model size.

    python -m benchmarks.fit_runs training_runs.csv [--rounds N] [--plot docs/predictions.svg]

It starts from the constants in planner/cost/efficiencies.py and strategy/stack.py, and prints the new ones and the
tables of docs/predictions.md. It takes about a minute, and each round half a minute more.
"""

import argparse
import gc
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.scatter import Panel, scatter_svg
from planner.cost import efficiencies
from planner.cost.fitting import Floats, fit, improved, linearized
from planner.cost.simulator import step_seconds_of
from planner.measure.rehearsal import with_gpu
from planner.run_errors import error_table, ranking_table
from planner.runs import Run, read_runs
from strategy.lowering import lower
from strategy.stack import STACKS

# A constant belongs to one generation of GPU, to all of them, to one stack, or to the network.
CONSTANTS = (
    *("hopper.sustained", "blackwell.sustained"),
    *("ampere.flash_1", "hopper.flash_1", "hopper.flash_2", "gpu.overlap_slowdown", "gpu.unfused_passes"),
    *("nanotron.host_seconds", "megatron-te.host_seconds", "network.congestion"),
)


def current(name: str) -> float:
    owner, field = name.split(".")
    owners = {**efficiencies.KERNELS, **STACKS, "gpu": efficiencies.AMPERE, "network": efficiencies.NCCL}
    return float(getattr(owners[owner], field))


class Case:
    """A run's program, which is priced again for each set of constants that concerns it."""

    def __init__(self, run: Run) -> None:
        self.plan = run.plan()
        self._program, self._known = lower(self.plan), dict[str, float]()

    def seconds(self, constants: Mapping[str, float]) -> float:
        plan, gpu = self.plan, self.plan.cluster.groups[0].gpu

        def owned(*owners: str) -> dict[str, float]:
            return {name.split(".")[1]: value for name, value in constants.items() if name.split(".")[0] in owners}

        kernels, stack = owned(gpu.generation, "gpu"), owned(plan.stack.name)
        network = owned("network") if plan.cluster.node_count > 1 else {}
        if (key := repr((kernels, stack, network))) not in self._known:
            cluster = with_gpu(plan.cluster, replace(gpu, calibration=kernels))
            with patch.object(efficiencies, "NCCL", efficiencies.NCCL._replace(**network)):
                trial = replace(plan, cluster=cluster, stack=replace(plan.stack, **stack))
                self._known[key] = step_seconds_of(trial, self._program)
        return self._known[key]


def folds_of(runs: Sequence[Run]) -> list[str]:
    """A model's size. A source with only one size would lose its GPU and its stack with it, so it goes by sweep."""
    sizes = [f"{run.model.layers} x {run.model.hidden}" for run in runs]
    counts = Counter(source for source, _ in {(run.source, size) for run, size in zip(runs, sizes, strict=True)})
    return [size if counts[run.source] > 1 else run.sweep for run, size in zip(runs, sizes, strict=True)]


def held_out(
    cases: Sequence[Case], folds: Sequence[str], at: Mapping[str, float], errors: Floats, slopes: Floats
) -> list[float]:
    """Each run's prediction with constants that were fitted without its fold.

    Those fits are steps from `at` along the slopes there. The predictions themselves are simulated in full.
    """
    others = {fold: improved(at, errors, slopes, weights=np.array(folds) != fold) for fold in set(folds)}
    return [case.seconds(others[fold]) for case, fold in zip(cases, folds, strict=True)]


def print_tables(title: str, *tables: list[list[str]]) -> None:
    print(f"\n{title}")
    for header, *rows in tables:
        print("", *(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path, help="the runs, as for `meshplan estimate --runs`")
    parser.add_argument("--rounds", type=int, default=0, help="of fitting; with none, the constants are only validated")
    parser.add_argument("--plot", type=Path, help="the SVG file to write")
    arguments = parser.parse_args()
    gc.disable()  # it would go over every program again and again
    runs = [run for run in read_runs(arguments.table) if run.step_seconds]
    cases, measured = [Case(run) for run in runs], [run.step_seconds for run in runs]

    def predict(trial: Mapping[str, float]) -> Floats:
        return np.array([case.seconds(trial) for case in cases])

    constants = fit({name: current(name) for name in CONSTANTS}, predict, measured, rounds=arguments.rounds)
    print(*(f"{name} = {value}" for name, value in constants.items()), sep="\n", flush=True)
    logs, slopes = linearized(predict, constants)
    unseen = held_out(cases, folds_of(runs), constants, logs - np.log(measured), slopes)
    for title, seconds in (("Step time, fitted", np.exp(logs).tolist()), ("Step time, held out by size", unseen)):
        print_tables(title, error_table(runs, seconds, measured), ranking_table(runs, seconds))
    print(f"\nNine in ten held-out runs are within {np.quantile(np.abs(np.divide(unseen, measured) - 1), 0.9):.1%}.")
    peaks = [case.plan.peak_bytes for case in cases]
    print_tables("Peak memory", error_table(runs, peaks, [run.peak_bytes for run in runs]))
    if arguments.plot:
        times = list(zip([run.source for run in runs], measured, unseen, strict=True))
        sizes = [(r.source, r.peak_bytes / 2**30, p / 2**30) for r, p in zip(runs, peaks, strict=True) if r.peak_bytes]
        panels = (
            Panel("Step time, each model size held out of the fit", "s", (0.2, 1, 3, 10, 30, 100, 400), times),
            Panel("Peak memory", "GiB", (3, 10, 30, 100, 200), sizes),
        )
        arguments.plot.write_text(scatter_svg(panels), "utf-8")


if __name__ == "__main__":
    main()
