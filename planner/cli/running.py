"""`meshplan run`."""

import os
import sys
from argparse import Namespace
from collections.abc import Mapping
from math import isfinite
from time import monotonic
from typing import Any, NamedTuple

import planner
from cuda_kernels import Backend
from mesh.checks import whole_number
from mesh.errors import DoesNotFitError, InputError
from planner.cli import CommandFailedError
from planner.cli.arguments import FRESH_LR, PRETRAINED_LR, flag
from planner.cli.planning import SEARCH_FLAGS, cluster_of, given, graph_of, options_of, print_json, table_optimizer_of
from planner.runtime.agreement import require_matching_size
from planner.runtime.check import Record, Verdict, compare, record, reference_plan
from planner.runtime.hosting import deal_ranks, require_room
from planner.runtime.job import Job, join
from planner.runtime.trainer import Trainer, TrainingError, checked_lr
from strategy.plan import Plan
from strategy.summary.text import counted, seconds_text
from strategy.tables import table_optimizers

_SHOWN_LOSSES = 20


def run(arguments: Namespace) -> None:
    steps, seed = whole_number(arguments.steps, "--steps", 1), whole_number(arguments.seed, "--seed", 0)
    lr = None if arguments.lr is None else checked_lr(arguments.lr)
    if arguments.plan is None and arguments.cluster is None:
        raise InputError("Give a cluster to plan for with --cluster, or a saved plan with --plan.")
    job = join(arguments.device, arguments.timeout)
    saved = None if arguments.plan is None else _saved_plan(arguments)
    cluster = saved.cluster if saved else cluster_of(arguments)
    require_matching_size(job, cluster.device_count)
    _print_processes(job)
    model = planner.open_model(arguments.model)
    graph = graph_of(model, arguments)
    if saved:
        saved.require_graph(graph)
    batches = model.batches(graph, text=arguments.text, seed=seed)
    plan = saved or job.shared_plan(lambda: planner.plan(graph, cluster, **options_of(arguments)))

    # Whatever can refuse the run comes before the weights, which may be a long download.
    backends = job.transport.backends if job.transport else deal_ranks(plan, arguments.device)
    require_room(plan, backends)
    reference = _checked_reference(plan, arguments.device) if arguments.check and not job.rank else None
    params = model.weights(graph, seed)
    if lr is None:
        lr = PRETRAINED_LR if model.pretrained else FRESH_LR
    if not job.rank:
        print(plan, end="\n\n", file=sys.stderr if arguments.json else sys.stdout, flush=True)

    def train(one: Plan, among: Job, label: str) -> tuple[Record, float]:
        trainer, started = Trainer(one, params, lr=lr, seed=seed, device=arguments.device, job=among), monotonic()
        try:
            found = record(trainer, batches, steps, with_tensors=arguments.check, progress=None if job.rank else label)
        except TrainingError as error:
            raise CommandFailedError(str(error)) from error
        return found, monotonic() - started

    found, seconds = train(plan, job, counted(plan.devices.device_count, "rank"))
    verdict = compare(graph, found, train(reference, Job(), "check")[0]) if reference else None
    if arguments.check:
        verdict = Verdict(*job.all_gather(verdict)[0])
    if arguments.json and not job.rank:
        print_json(_as_dict(found, seconds, _Placement.of(plan, job, backends), verdict))
    elif not job.rank:
        weights = "pretrained" if model.pretrained else "seeded random"
        _print_losses(found.losses)
        print(f"Ran {counted(steps, 'step')} in {seconds_text(seconds)}, from {weights} weights.")
        print(_Placement.of(plan, job, backends).describe(plan.cluster.device_count))
    if verdict and not verdict.passed:
        raise CommandFailedError(str(verdict))
    if verdict and not (arguments.json or job.rank):
        print(verdict)


def _saved_plan(arguments: Namespace) -> Plan:
    """The plan in the file, which also supplies the sequence length and the dtype where they were left out."""
    if flags := ", ".join(map(flag, given(arguments, *SEARCH_FLAGS))):
        raise InputError(f"A saved plan is run as it is. Leave out {flags}, or leave out --plan to plan again.")
    plan = Plan.load(arguments.plan)
    if (cluster := cluster_of(arguments, plan.cluster)) != plan.cluster:
        other = f"not {cluster}" if str(cluster) != str(plan.cluster) else "with other memory, speeds or links"
        raise InputError(f"The plan is for the cluster {plan.cluster}, {other}. Plan again, or leave out the cluster.")
    if arguments.optimizer not in (None, plan.optimizer):
        raise InputError(f"The plan is for the optimizer {plan.optimizer}, not {arguments.optimizer}. Plan again.")
    tables = table_optimizer_of(arguments)
    if tables and table_optimizers(plan.graph, tables) != plan.graph.table_optimizers:
        raise InputError(f"The plan has other table optimizers: {plan.table_optimizers or 'none'}. Plan again.")
    job = plan.to_dict()
    vars(arguments).update({name: job[name] for name in ("seq", "dtype") if getattr(arguments, name) is None})
    return plan


def _checked_reference(plan: Plan, device: str) -> Plan:
    reference = reference_plan(plan)
    try:
        require_room(reference, deal_ranks(reference, device))
    except DoesNotFitError as error:
        raise DoesNotFitError(f"--check runs the whole batch at once, on one device. {error}") from None
    return reference


class _Placement(NamedTuple):
    backend: str
    ranks: int
    gpus: int
    processes: int

    @classmethod
    def of(cls, plan: Plan, job: Job, backends: Mapping[int, Backend]) -> "_Placement":
        name, ranks = next(iter(backends.values())).name, plan.devices.device_count
        gpus = ranks if job.transport else len({backend.index for backend in backends.values()})
        return cls(name, ranks, gpus if name == "cupy" else 0, job.size)

    def describe(self, devices: int) -> str:
        where = f"{counted(self.gpus, 'CUDA device')}, through CuPy" if self.gpus else "the CPU, through NumPy"
        if self.processes > 1:
            where += f" and {'NCCL' if self.gpus else 'MPI'}, with a process for each"
        idle = devices - self.ranks
        unused = f" The plan leaves {idle:,} of the cluster's {devices:,} devices idle." if idle else ""
        return f"{counted(self.ranks, 'rank')} ran on {where}.{unused}"


def _print_processes(job: Job) -> None:
    """When a rank is killed, mpiexec ends the others before they can name it, and reports only a process id."""
    by_host: dict[str, list[str]] = {}
    for rank, (host, pid) in enumerate(job.all_gather([os.uname().nodename, os.getpid()])):
        by_host.setdefault(host, []).append(f"rank {rank} is {pid}")
    for host, processes in by_host.items() if job.transport and not job.rank else ():
        print(f"Processes on {host}: {', '.join(processes)}", file=sys.stderr)


def _print_losses(losses: list[float]) -> None:
    stride = -(-len(losses) // _SHOWN_LOSSES)
    for step, loss in enumerate(losses, 1):
        if step in (1, len(losses)) or not step % stride:
            print(f"step {step:>{len(str(len(losses)))}}  loss {loss:.4f}")


def _as_dict(found: Record, seconds: float, placement: _Placement, verdict: Verdict | None) -> dict[str, Any]:
    def number(value: float) -> float | None:
        return value if isfinite(value) else None  # JSON has no NaN

    data = {
        "losses": [number(loss) for loss in found.losses],
        **placement._asdict(),
        "seconds": seconds,
    }
    if verdict:
        data |= {"max_error": number(verdict.max_error), "error_limit": verdict.limit, "worst": verdict.worst}
    return data
