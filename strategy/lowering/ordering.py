"""Passes over lists of instructions: what can wait, what should start early, and when each buffer dies."""

from __future__ import annotations

from collections.abc import Sequence

from strategy.program import Buffer, Instruction, Phase, Reshard, Send, Weight

PREFETCHED_WEIGHTS = 8  # about one block of a decoder
PRESSING_BUCKETS = 3  # of reductions in flight; more would hold more gradients in memory


def split_backward(instructions: Sequence[Instruction]) -> list[list[Instruction]]:
    """The instructions that an earlier stage waits for, and the rest."""
    urgent: list[Instruction] = []
    rest: list[Instruction] = []
    awaited: set[Buffer] = set()
    for instruction in reversed(instructions):
        if isinstance(instruction.action, Send) or not awaited.isdisjoint(instruction.writes):
            awaited.update(instruction.reads)
            urgent.append(instruction)
        else:
            rest.append(instruction)
    return [urgent[::-1], rest[::-1]] if urgent else [rest[::-1], []]


def prefetched(instructions: list[Instruction]) -> list[Instruction]:
    """Starts each gather of a weight some gathers ahead of its use, so that compute can hide it."""
    gathers = [
        position
        for position, (action, reads, _, _) in enumerate(instructions[1:])
        if isinstance(action, Reshard)
        and action.background
        and isinstance(instructions[position].action, Weight)
        and instructions[position].writes == reads
    ]
    slots = list(range(len(instructions)))
    for order, position in enumerate(gathers):
        earlier = gathers[order - PREFETCHED_WEIGHTS] if order >= PREFETCHED_WEIGHTS else -1
        slots[position] = slots[position + 1] = earlier
    return [instructions[position] for position in sorted(range(len(slots)), key=slots.__getitem__)]


def phases(passes: Sequence[Sequence[Instruction]]) -> list[Phase]:
    """Consecutive passes, with each buffer freed after its last use in any of them."""
    seen: set[Buffer] = set()
    result = []
    for instructions in reversed(passes):
        frees = []
        for instruction in reversed(instructions):
            dying = []
            for buffer in instruction.reads + instruction.writes:
                if buffer not in seen:
                    seen.add(buffer)
                    dying.append(buffer)
            frees.append(dying)
        result.append(Phase(instructions, frees[::-1]))
    return result[::-1]
