"""Pipeline schedules: the order of each stage's work, as data that the simulator and the runtime both read."""

from __future__ import annotations

from enum import IntEnum, StrEnum
from typing import NamedTuple


class Pass(IntEnum):
    FORWARD = 0
    BACKWARD = 1
    WEIGHTS = 2  # the part of the backward pass that no other stage waits for


class Task(NamedTuple):
    """One pass of one micro-batch over a chunk. Chunk c belongs to stage c modulo the number of stages."""

    kind: Pass
    chunk: int
    micro_batch: int


class Schedule(StrEnum):
    GPIPE = "gpipe"
    ONE_F_ONE_B = "1f1b"
    INTERLEAVED = "interleaved"  # several chunks on each stage; the micro-batches are a multiple of the stages
    ZERO_BUBBLE = "zero-bubble"  # ZB-H1 of Qi et al. 2023: 1F1B with the weight gradients put off

    def warm_up(self, stage: int, stages: int, chunks: int, micro_batches: int) -> int:
        """How many forward passes a stage runs before it starts to alternate."""
        passes = micro_batches * chunks // stages
        if self is Schedule.GPIPE:
            return passes
        later_stages = stages - stage - 1
        return min(passes, 2 * later_stages + chunks - stages if self is Schedule.INTERLEAVED else later_stages)

    def in_flight(self, stage: int, stages: int, chunks: int, micro_batches: int) -> int:
        """The most passes whose activations a stage holds at once."""
        delayed = stage if self is Schedule.ZERO_BUBBLE else 0
        held = self.warm_up(stage, stages, chunks, micro_batches) + 1 + delayed
        return min(held, micro_batches * chunks // stages)

    def tasks(self, stage: int, stages: int, chunks: int, micro_batches: int, training: bool = True) -> list[Task]:
        own = range(stage, chunks, stages)
        rounds = [range(first, min(first + stages, micro_batches)) for first in range(0, micro_batches, stages)]
        forward = [Task(Pass.FORWARD, chunk, micro) for batch in rounds for chunk in own for micro in batch]
        if not training:
            return forward
        backward = [Task(Pass.BACKWARD, chunk, micro) for batch in rounds for chunk in reversed(own) for micro in batch]
        weights = [task._replace(kind=Pass.WEIGHTS) for task in backward if self is Schedule.ZERO_BUBBLE]
        warm_up = self.warm_up(stage, stages, chunks, micro_batches)
        order = forward[:warm_up]
        for index, task in enumerate(backward):
            order += [*forward[warm_up + index : warm_up + index + 1], task]
            if index >= stage:
                order += weights[index - stage : index - stage + 1]
        return order + weights[max(len(weights) - stage, 0) :]
