"""What the search tells the user in words: why a model does not fit, and what is unusual about a plan."""

from __future__ import annotations

import re
from math import ceil, isfinite

from mesh import DoesNotFitError
from planner.cost.confidence import memory_notes
from planner.search.problem import Problem
from strategy.graph import Graph, widened
from strategy.plan import Plan
from strategy.recompute import Recompute
from strategy.storage import OPTIMIZER_MOMENTS
from strategy.tables import TABLE_MOMENTS, is_looked_up, table_obstacle


def _amount(size: float) -> str:
    scale, unit = next((pair for pair in ((2**30, "GiB"), (2**20, "MiB")) if size >= pair[0]), (2**10, "KiB"))
    return f"{size / scale:,.1f} {unit}"


def _remedies(problem: Problem, shortfall: float) -> str:
    given, graph = problem.constraints, problem.graph
    remedies = [f"use more devices (at least {ceil(problem.cluster.device_count * shortfall):,}) or larger ones"]
    fixed = [name for name in ("dp", "tp", "pp", "cp", "micro_batch", "meshes", "pins") if getattr(given, name)]
    fixed += ["zero"] * (given.zero in (0, 1, 2)) + ["recompute"] * (
        given.recompute in (Recompute.NONE, Recompute.SELECTIVE)
    )
    if fixed:
        remedies.insert(0, f"leave {', '.join(fixed)} to the search")
    if any(graph.tensors[weight].dtype.itemsize > 2 for weight in graph.weights):
        remedies.append("use bfloat16")
    if graph.sequence_length > 1:
        remedies.append("shorten the sequence")
    if graph.analysis.batching.obstacle and graph.batch_size > 1:
        remedies.append("lower the batch, which cannot be cut into micro-batches")
    if problem.is_training:
        remedies.append("train fewer weights (LoRA), or run forward only")
    return f"To make it fit, {'; or '.join(remedies)}."


def require_room(problem: Problem) -> None:
    """Refuses at once a model whose state alone, perfectly sharded, is more than the cluster holds."""
    graph, cluster = problem.graph, problem.cluster
    needed = 0
    for weight in graph.weights:
        size, dtype = graph.tensors[weight].size, graph.tensors[weight].dtype
        copies = 1 + (widened(dtype) != dtype) + OPTIMIZER_MOMENTS[problem.constraints.optimizer]
        if weight in graph.analysis.tables:  # which has no dense gradient
            copies = (widened(dtype) != dtype) + TABLE_MOMENTS
        needed += size * (dtype.itemsize + copies * widened(dtype).itemsize * (weight in graph.analysis.differentiated))
    usable = sum(group.device_count * cluster.usable_bytes(group.gpu) for group in cluster.groups)
    if needed > usable:
        what = "weights, gradients and optimizer state" if problem.is_training else "weights"
        raise DoesNotFitError(
            f"{graph.name} does not fit on {cluster}: its {what} alone need {_amount(needed)} ({needed:,} bytes), "
            f"and the devices have {_amount(usable)} ({usable:,} bytes) after {cluster.headroom:.0%} headroom. "
            + _remedies(problem, needed / usable)
        )


def does_not_fit(problem: Problem, needed: float, usable: float) -> DoesNotFitError:
    cluster = problem.cluster
    if not isfinite(needed):
        needed = usable = min(cluster.usable_bytes(group.gpu) for group in cluster.groups)
    needed = max(needed, usable + 1)
    return DoesNotFitError(
        f"{problem.graph.name} does not fit on {cluster}: the leanest plan needs at least {_amount(needed)} "
        f"({needed:,.0f} bytes) on a device that has {_amount(usable)} ({usable:,.0f} bytes) after "
        f"{cluster.headroom:.0%} headroom. {_remedies(problem, needed / usable)}"
    )


def notes_on(problem: Problem, plan: Plan) -> tuple[str, ...]:
    graph, given, notes = problem.graph, problem.constraints, []
    if idle := problem.cluster.device_count - plan.devices.device_count:
        is_forced = given.meshes or given.stage_map or any((given.dp, given.tp, given.cp, given.pp, given.ep))
        cause = "under the given constraints" if is_forced else "because using them would be no faster"
        notes.append(f"{idle:,} of {problem.cluster.device_count:,} devices are left idle, {cause}.")
    if graph.analysis.batching.obstacle and graph.batch_size > 1:
        notes.append(f"The batch runs as one micro-batch, because {graph.analysis.batching.obstacle}.")
    for weight in sorted(graph.trainable) if graph.table_optimizers else ():
        if is_looked_up(graph, weight) and (obstacle := table_obstacle(graph, weight)):
            notes.append(f"{graph.tensors[weight].name} keeps a dense gradient and {plan.optimizer}: it {obstacle}.")
    return (*notes, *_without_a_rule(graph), *memory_notes(plan))


def _without_a_rule(graph: Graph) -> list[str]:
    unsplit: dict[str, list[str]] = {}
    for node, routine in zip(graph.nodes, graph.analysis.routines, strict=True):
        if node.op == "opaque" and routine.rule.sizes and not routine.rule.splittable:
            module = re.sub(r"(^|\.)opaque(_\d+)?$", "", node.name) or "the top module"
            unsplit.setdefault(str(dict(node.attributes)["operator"]), []).append(module)
    return [
        f"{operator} has no rule, so it runs unsplit in {first}{f' and {len(others):,} more' if others else ''}. "
        "planner.trace takes `rules`."
        for operator, (first, *others) in ((operator, dict.fromkeys(modules)) for operator, modules in unsplit.items())
    ]
