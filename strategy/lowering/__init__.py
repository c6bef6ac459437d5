"""Turns a plan into the program of each stage."""

from __future__ import annotations

from strategy.lowering.chunk import ChunkLowering
from strategy.lowering.fusion import Fusion
from strategy.lowering.ordering import phases, prefetched, split_backward
from strategy.lowering.placement import Placements
from strategy.lowering.update import lower_update
from strategy.plan import Plan
from strategy.program import Phase, Program, StageProgram
from strategy.schedule import Pass, Schedule
from strategy.stack import OURS
from strategy.tables import require_tables_at_rest


def lower(plan: Plan) -> Program:
    require_tables_at_rest(plan)
    placements, fused = Placements(plan), Fusion(plan.micro_batches)
    passes: list[dict[tuple[Pass, int], Phase]] = [{} for _ in plan.stages]
    for index in range(len(plan.chunks)):
        chunk = ChunkLowering(plan, index, placements)
        work = [chunk.forward(), chunk.backward()] if plan.graph.trainable else [chunk.forward()]
        if plan.stack == OURS:  # another stack's switches say what it fuses
            work = fused(work)
        if plan.graph.trainable and plan.schedule is Schedule.ZERO_BUBBLE:
            work[1:] = split_backward(work[1])
        for kind, phase in zip(Pass, phases([prefetched(part) for part in work]), strict=False):
            passes[plan.stage_of_chunk(index)][kind, index] = phase
    stages = []
    for index, stage in enumerate(plan.stages):
        (update,) = phases([lower_update(plan, index, placements)])
        stages.append(StageProgram(stage.mesh, placements.stored[index], plan.tasks(index), passes[index], update))
    return Program(tuple(stages), plan.micro_batches)
