from collections import Counter
from itertools import accumulate, product

import pytest

from planner.cost.pipeline import task_times
from strategy.schedule import Pass, Schedule


def makespan(schedule, stages, micro_batches, seconds):
    """`seconds[chunk]` gives the time of each pass."""
    chunks, waits = len(seconds), {}
    for chunk in range(chunks):
        waits[Pass.FORWARD, chunk] = {(Pass.FORWARD, chunk - 1): 0.0} if chunk else {}
        waits[Pass.BACKWARD, chunk] = {(Pass.BACKWARD, chunk + 1): 0.0} if chunk + 1 < chunks else {}
        waits[Pass.WEIGHTS, chunk] = {}
    orders = [schedule.tasks(stage, stages, chunks, micro_batches) for stage in range(stages)]
    times = task_times(orders, {(kind, chunk): seconds[chunk][kind] for kind, chunk in waits}, waits)
    return max(end for _, end in times.values())


@pytest.mark.parametrize("schedule", [Schedule.GPIPE, Schedule.ONE_F_ONE_B])
def test_a_step_is_the_sum_of_the_stages_and_one_more_of_the_slowest(schedule):
    assert makespan(schedule, 4, 2, [(time / 4, time * 3 / 4, 0) for time in (1, 1, 1, 5)]) == 13


def test_the_bubbles_are_those_of_the_papers():
    assert makespan(Schedule.ONE_F_ONE_B, 4, 8, [(2, 4, 0)] * 4) == 8 * 6 + 3 * 6
    assert makespan(Schedule.INTERLEAVED, 4, 8, [(1, 2, 0)] * 8) == 8 * 6 + 3 * 6 / 2
    assert makespan(Schedule.ZERO_BUBBLE, 4, 8, [(2, 2, 2)] * 4) == 8 * 6 + 3 * 6 / 3


@pytest.mark.parametrize("schedule", list(Schedule))
def test_every_schedule_does_each_pass_once_and_holds_what_it_says(schedule):
    is_interleaved = schedule is Schedule.INTERLEAVED
    for stages, count, rounds in product((1, 2, 3, 5), (1, 2, 4, 7), (2, 3) if is_interleaved else (1,)):
        micro_batches, chunks = count * stages if is_interleaved else count, stages * rounds
        assert makespan(schedule, stages, micro_batches, [(1, 1, 1)] * chunks) >= 2 * rounds * micro_batches
        last = Pass.WEIGHTS if schedule is Schedule.ZERO_BUBBLE else Pass.BACKWARD
        for stage in range(stages):
            tasks = schedule.tasks(stage, stages, chunks, micro_batches)
            assert Counter(task.kind for task in set(tasks)) == dict.fromkeys(range(last + 1), rounds * micro_batches)
            held = accumulate((task.kind is Pass.FORWARD) - (task.kind is last) for task in tasks)
            assert max(held) == schedule.in_flight(stage, stages, chunks, micro_batches)
