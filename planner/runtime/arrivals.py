"""When each stage starts its receives, so that ranks in separate processes follow one order.

A send may hold up its rank until the receive has started. So all stages' transfers are put in one order, by replaying
the schedule, and a stage starts a receive before any transfer of its own that comes later than the send. Then the
earliest unfinished call always finds its partners ready, and each channel is read in the order of its sends.
"""

from __future__ import annotations

from typing import NamedTuple

from strategy.program import Call, Instruction, Program, Receive, Send, StageProgram, Tag


class Transfer(NamedTuple):
    instruction: Instruction
    micro_batch: int
    kernels: int  # since the stage's previous transfer. They stand for time, which decides only how much overlaps.

    @property
    def key(self) -> tuple[Tag, int]:
        assert isinstance(self.instruction.action, Send | Receive)
        return self.instruction.action.tag, self.micro_batch


def arrivals(program: Program, stage: int) -> list[list[Transfer]]:
    """The receives that a stage starts as the step begins, and then along with each of its transfers."""
    transfers = [_transfers(one) for one in program.stages]
    receives = {one.key: one for one in transfers[stage] if isinstance(one.instruction.action, Receive)}
    started: list[list[Transfer]] = [[]]
    clocks, done = [0] * len(transfers), [0] * len(transfers)
    sent: dict[tuple[Tag, int], int] = {}
    for _ in range(sum(map(len, transfers))):
        possible = []
        for index, own in enumerate(transfers):
            for transfer in own[done[index] : done[index] + 1]:
                if isinstance(transfer.instruction.action, Send) or transfer.key in sent:
                    possible.append((max(clocks[index] + transfer.kernels, sent.get(transfer.key, 0)), index))
        now, index = min(possible)
        transfer = transfers[index][done[index]]
        clocks[index], done[index] = now, done[index] + 1
        if index == stage:
            started.append([])
        if not isinstance(action := transfer.instruction.action, Send):
            del sent[transfer.key]
            continue
        sent[transfer.key] = now
        if action.stage == stage:
            started[-1].append(receives[transfer.key])
    return started


def _transfers(stage: StageProgram) -> list[Transfer]:
    transfers, kernels = [], 0
    for phase, micro_batch in [
        *((stage.passes[task[:2]], task.micro_batch) for task in stage.tasks),
        (stage.update, 0),
    ]:
        for instruction in phase.instructions:
            kernels += isinstance(instruction.action, Call)
            if isinstance(instruction.action, Send | Receive):
                transfers.append(Transfer(instruction, micro_batch, kernels))
                kernels = 0
    return transfers
