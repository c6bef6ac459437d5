"""Each rank writes its own shards into a draft, which rank 0 publishes once all are on the disk."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from mesh.checks import whole_number
from mesh.errors import InputError
from planner.checkpoint.directory import as_folder, complete, discard, explaining, locked, new_draft, prune, publish
from planner.checkpoint.manifest import MANIFEST, PLAN, Manifest, Piece, described, encode, local_shape
from planner.checkpoint.reading import Checkpoint
from planner.checkpoint.tensor_file import Pending, write_arrays, write_bytes
from planner.runtime.agreement import by_rank_zero, together
from planner.runtime.job import Job
from strategy.graph import widened

if TYPE_CHECKING:
    from planner.runtime.trainer import Trainer

KEPT = 2
_log = logging.getLogger(__name__)


class Saver:
    """The one writer of a directory, from `saving_to`."""

    def __init__(self, directory: Path, keep: int | None) -> None:
        self._directory, self._keep = directory, keep

    def save(self, trainer: Trainer, extra: Any = None) -> Path:
        trainer.require_intact()
        try:
            json.dumps(extra)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"extra must be a value that JSON can hold: {error}.") from error
        job, started, action = trainer.job, monotonic(), f"save step {trainer.steps} in {self._directory}"

        @explaining(action)
        def begin() -> str:
            self._require_successor(trainer)
            return new_draft(self._directory).name

        @explaining(action)
        def write() -> list[Any]:
            if not draft.is_dir():
                raise InputError(f"Rank {job.rank} does not see {draft}. Use a folder that all hosts share.")
            return [report for rank in trainer.states if (report := _write_shards(trainer, rank, draft))]

        @explaining(action)
        def finish() -> str:
            _write_manifest(trainer, [report for own in reports for report in own], extra, draft)
            folder = publish(draft, trainer.steps)
            if self._keep:
                prune(self._directory, self._keep)
            _log.info("Saved %s in %.2f s", folder, monotonic() - started)
            return folder.name

        draft = self._directory / by_rank_zero(job, begin)
        try:
            reports = job.all_gather(together(job, write))
            return Path(self._directory, by_rank_zero(job, finish))
        finally:
            if not job.rank:
                discard(draft)

    def _require_successor(self, trainer: Trainer) -> None:
        """Or this checkpoint would never be resumed, or would have another model's pruned."""
        if complete(self._directory):
            newest = Checkpoint(self._directory)
            newest.require_plan(trainer.plan)
            if newest.steps > trainer.steps:
                raise InputError(
                    f"{newest.path} is later than this trainer's step {trainer.steps}. "
                    "Resume from it, move it away, or save to another folder."
                )


@contextmanager
def saving_to(directory: str | os.PathLike[str], job: Job, keep: int | None = KEPT) -> Iterator[Saver]:
    folder, keep = as_folder(directory), None if keep is None else whole_number(keep, "The checkpoints to keep", 1)
    with ExitStack() as stack:

        def claim() -> None:
            if os.path.lexists(folder / MANIFEST):
                raise InputError(f"{folder} holds a {MANIFEST}. Give a folder of checkpoints, not one checkpoint.")
            stack.enter_context(locked(folder))

        by_rank_zero(job, claim)
        yield Saver(folder, keep)


def _write_shards(trainer: Trainer, rank: int, draft: Path) -> tuple[str, Any, Any] | None:
    """The file's name, record and pieces. A tied weight is written by the first stage that holds it."""
    plan, state, backend = trainer.plan, trainer.states[rank], trainer.transport.backends[rank]
    arrays, keys = {}, {}
    for index, weight in described(plan).items():
        is_first_stage = index in state.weights and rank in plan.stages[plan.stage_of_weight(weight.names[0])].mesh
        if is_first_stage and (owned := state.owned(index)) and owned[1][0].size:
            box, shards = owned
            keys[index] = box, [f"{f'moment{k}' if k else 'weight'}/{weight.names[0]}" for k in range(len(shards))]
            for key, shard in zip(keys[index][1], shards, strict=True):
                arrays[key] = Pending(local_shape(weight.dims, box), shard.dtype, partial(backend.to_host, shard))
    if not arrays:
        return None
    name = f"rank-{rank:05}.safetensors"
    record, blocks = write_arrays(draft / name, arrays)
    return name, record, [(index, box, [blocks[key] for key in own]) for index, (box, own) in keys.items()]


def _write_manifest(trainer: Trainer, reports: list[Any], extra: Any, draft: Path) -> None:
    plan = trainer.plan
    files = {PLAN: write_bytes(draft / PLAN, plan.to_proto().SerializeToString(deterministic=True))}
    weights = described(plan)
    for name, record, pieces in reports:
        files[name] = record
        for index, box, arrays in pieces:
            weights[index].pieces.append(Piece(name, box, arrays))
    stored = [one._replace(dtype=widened(one.dtype)) if one.optimizer else one for one in weights.values()]
    manifest = Manifest(plan.graph.name, trainer.steps, trainer.tokens, trainer.settings, extra, files, stored)
    write_bytes(draft / MANIFEST, encode(manifest))
