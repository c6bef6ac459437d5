"""When each stage of a pipeline starts and ends, given how long its tasks take and what they wait for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from strategy.schedule import Pass, Task

PassKey = tuple[Pass, int]  # a pass over a chunk


def task_times(
    orders: Sequence[Sequence[Task]],
    seconds: Mapping[PassKey, float],
    waits: Mapping[PassKey, Mapping[PassKey, float]],
) -> dict[Task, tuple[float, float]]:
    """The start and end of every task. `waits` gives the passes whose data a pass needs, and its time in transit."""
    times: dict[Task, tuple[float, float]] = {}
    done, clocks = [0] * len(orders), [0.0] * len(orders)
    blocked: dict[tuple[Pass, int, int], list[int]] = {}
    runnable = list(range(len(orders)))
    while runnable:
        stage = runnable.pop()
        order = orders[stage]
        while done[stage] < len(order):
            task = order[done[stage]]
            needs = [(Task(*source, task.micro_batch), delay) for source, delay in waits[task[:2]].items()]
            if missing := [source for source, _ in needs if source not in times]:
                blocked.setdefault(missing[0], []).append(stage)
                break
            start = max([clocks[stage], *(times[source][1] + delay for source, delay in needs)])
            clocks[stage] = start + seconds[task[:2]]
            times[task] = start, clocks[stage]
            done[stage] += 1
            runnable += blocked.pop(task, ())
    if blocked:
        raise RuntimeError(f"the schedule deadlocks, waiting for {sorted(blocked)}")
    return times
