"""Each plan beside the best of a grid of uniform recipes, all priced by `estimate`. Every figure is a prediction.

python -m benchmarks.quality [job ...]
"""

import argparse
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import planner
from mesh import Cluster, InputError
from planner.cost.simulator import simulate
from planner.search.space import divisors
from strategy import Plan

JOBS = {
    "six": ("llama-3-8b", "6xh100", 48, 8192),
    "small-memory": ("llama-3-8b", "3x8xa100-40gb", 96, 8192),
    "long": ("llama-3-8b", "4x8xh100", 8, 131072),
    "mixed": ("llama-3-70b", "4x8xh100+4x8xa100-80gb", 256, 4096),
    "experts": ("mixtral-8x7b", "3x8xh100", 96, 4096),
}


class Priced(NamedTuple):
    flags: dict
    plan: Plan


def shapes(graph, cluster):
    """Every dp, tp, pp, cp and ep that uses all the devices."""
    count = cluster.device_count
    experts = any(routine.rule.joint for routine in graph.analysis.routines)
    for pp, tp, cp in product(divisors(count), repeat=3):
        dp, rest = divmod(count, pp * tp * cp)
        if dp and not rest and dp <= graph.batch_size and tp <= 16:
            for ep in divisors(dp) if experts else [1]:
                yield {"dp": dp, "tp": tp, "pp": pp, "cp": cp, "ep": ep}


def best_gridded_recipe(graph, cluster, virtual_stages=(1, 2, 4, 8), micro_batches=(1, 2, 4), hopeless=None):
    """A shape whose fastest setting takes `hopeless` times as long as the best so far is not tried further."""
    best = None
    for shape in sorted(shapes(graph, cluster), key=lambda one: (one["tp"] * one["cp"], one["pp"])):
        pipelines = [("1f1b", 1)]
        if shape["pp"] > 1:
            pipelines += [("zero-bubble", 1), *(("interleaved", count) for count in virtual_stages if count > 1)]
        sizes = [size for size in micro_batches if size * shape["dp"] <= graph.batch_size]
        for (schedule, rounds), size, split in product(pipelines, sizes, [False, True][: 1 + (shape["tp"] > 1)]):
            fixed = shape | {
                "schedule": schedule,
                "virtual_stages": rounds,
                "micro_batch": size,
                "sequence_parallel": split,
            }
            levels = [1, 0, 2, 3] if shape["dp"] * shape["cp"] > 1 else [0]
            for recompute, zero in product(("none", "selective", "full"), levels):
                flags = fixed | {"recompute": recompute, "zero": zero}
                try:
                    plan = planner.estimate(graph, cluster, **flags)
                except InputError:
                    break
                if plan.fits and (best is None or plan.step_seconds < best.plan.step_seconds):
                    best = Priced(flags, plan)
                if hopeless and best and zero == levels[0] and plan.step_seconds > hopeless * best.plan.step_seconds:
                    break
    return best


def repriced(plan, links, compute):
    """The same plan's step time when links and arithmetic are so many times as fast."""
    groups = [
        replace(
            group,
            internode_bandwidth=group.internode_bandwidth * links,
            gpu=replace(
                group.gpu,
                link_bandwidth=group.gpu.link_bandwidth * links,
                flops={dtype: rate * compute for dtype, rate in group.gpu.flops.items()},
            ),
        )
        for group in plan.cluster.groups
    ]
    return simulate(replace(plan, cluster=Cluster(groups))).step_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    for name in parser.parse_args().jobs:
        model, spec, batch, seq = JOBS[name]
        graph, cluster = planner.load(model, batch=batch, seq=seq), Cluster(spec)
        plan, (flags, recipe) = planner.plan(graph, cluster), best_gridded_recipe(graph, cluster, hopeless=1.1)
        gains = [repriced(recipe, *change) / repriced(plan, *change) for change in product((0.8, 1.2), repeat=2)]
        print(
            f"{model} on {spec}, {batch} x {seq}: plan {plan.step_seconds:.3f} s, of which compute "
            f"{plan.prediction.compute_seconds:.3f} s; recipe {recipe.step_seconds:.3f} s; "
            f"gain {recipe.step_seconds / plan.step_seconds:.3f} ({min(gains):.3f} to {max(gains):.3f} at ±20%)"
        )
        print(f"  {flags}", flush=True)


if __name__ == "__main__":
    main()
