"""Refuses a job whose processes were given different things, which would hang it or train a wrong model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from mesh.errors import DoesNotFitError, InputError
from planner.runtime.arrays import on_host
from planner.runtime.job import Job
from strategy.plan import Plan

SAMPLED_ELEMENTS = 4096  # of each array: enough to tell other random draws and other rows of data

T = TypeVar("T")


def together(job: Job, work: Callable[[], T]) -> T:
    """Each process's own result. An `InputError` on any of them is raised on all."""
    if not job.transport:
        return work()
    refusal = None
    try:
        result = work()
    except InputError as error:
        refusal = isinstance(error, DoesNotFitError), str(error)
    for does_not_fit, message in filter(None, job.all_gather(refusal)):
        raise (DoesNotFitError if does_not_fit else InputError)(message)
    return result


def by_rank_zero(job: Job, work: Callable[[], Any]) -> Any:
    """What `work` gives on rank 0, which alone calls it, as it comes back from JSON."""
    return job.all_gather(together(job, lambda: None if job.rank else work()))[0]


def require_matching_size(job: Job, devices: int) -> None:
    if job.transport and job.size != devices:
        raise InputError(
            f"The launcher started {job.size} processes, but the cluster has {devices:,} device{'s' * (devices > 1)}. "
            f"Start one process for each device, or plan for a cluster of {job.size}, such as {job.size}xcpu or "
            f"{job.size}xh100."
        )


def require_same_training(job: Job, plan: Plan, weights: Mapping[int, Any], settings: object) -> None:
    if not job.transport:
        return
    from strategy.serialization.plan import write_plan  # which imports protobuf

    message = write_plan(replace(plan, prediction=None, search=None, notes=()))
    job.require_same(
        {
            "The model of {} is not that of rank 0. Trace the same model, with the same batch size, on every rank.": (
                message.graph.SerializeToString(deterministic=True)
            ),
            "The plan of {} is not that of rank 0, as can happen when a search has a time limit. Load one saved plan "
            "on every rank, or search once: planner.join().shared_plan(lambda: planner.plan(...)).": (
                message.SerializeToString(deterministic=True)
            ),
            "The seed or the optimizer's settings of {} are not those of rank 0.": repr(settings).encode(),
            "The parameters of {} are not those of rank 0. Draw them from the same seed on every rank.": (
                fingerprint(weights[index] for index in sorted(weights))
            ),
        }
    )
    require_matching_size(job, plan.cluster.device_count)


def require_same_batch(job: Job, arrays: Mapping[str, Any], update: object) -> None:
    if job.transport:
        job.require_same(
            {
                "The batch of {} is not that of rank 0. Give every rank the whole batch; each takes its own part.": (
                    fingerprint(arrays[name] for name in sorted(arrays))
                ),
                "The call, the step or the learning rate of {} is not that of rank 0.": repr(update).encode(),
            }
        )


def fingerprint(arrays: Iterable[Any]) -> bytes:
    """The shapes, and a sample of those values that are in memory. Lazy sources are left unread."""
    parts = []
    for array in arrays:
        parts.append(repr(tuple(array.shape)).encode())
        is_in_memory = isinstance(array, np.ndarray) or hasattr(array, "__cuda_array_interface__")
        if is_in_memory and not isinstance(array, np.memmap):
            steps = [1] * array.ndim
            while np.prod(kept := -(-np.array(array.shape) // steps)) > SAMPLED_ELEMENTS:
                steps[kept.argmax()] *= 2
            parts.append(on_host(array[(*(slice(None, None, step) for step in steps), ...)]).tobytes())
    return b"".join(parts)
