import pytest

from mesh.groups.health import Health, Pulse, Verdict

LEFT, WAITING = {"left": True}, {"waited": 11}
RAISED = {"left": True, "error": "raised KeyError"}


def verdict(*states, seconds=0):
    """The verdict on ranks that have been in these states for some seconds. None is a rank that says nothing."""
    health = Health(len(states), 10, now=0)
    for now in range(seconds + 1):
        for rank, state in reversed(list(enumerate(states))):
            if state is not None:
                health.hear(Pulse(rank, len(states), 10, **state), now)
    return health.verdict


@pytest.mark.parametrize(
    ("states", "seconds", "failure"),
    [
        ([{}, {}, {}], 1000, ""),
        ([{"waited": 9}, {}, LEFT], 9, ""),
        ([{}, RAISED, {}], 1, ""),
        ([{}, RAISED, {}], 4, "Rank 1 raised KeyError"),
        ([{"rounds": 1}, RAISED, {}], 0, "Rank 1 raised KeyError"),
        ([LEFT, RAISED, LEFT], 0, "Rank 1 raised KeyError"),
        ([{}, {}, {"error": "was interrupted.", "fatal": True}], 0, "Rank 2 was interrupted."),
        ([{"rounds": 1}, {"rounds": 1}, LEFT], 0, "Rank 2 exited while the other ranks still had work for it."),
        ([{}, None, {}], 11, "Timed out after 10 s: rank 1 stopped responding."),
        ([WAITING, {}, {"waited": 1}], 0, "Timed out after 10 s: the other ranks are waiting for rank 1."),
        ([LEFT, {}, {}], 11, "Timed out after 10 s: the other ranks are waiting for ranks 1, 2."),
        ([WAITING, WAITING], 0, "Timed out after 10 s: all ranks are waiting for each other. Check the network."),
    ],
)
def test_the_rank_to_blame_is_named(states, seconds, failure):
    assert verdict(*states, seconds=seconds) == Verdict(failure)


def test_ranks_that_end_alike_have_finished():
    assert verdict(LEFT, LEFT) == Verdict(finished=True)
    assert verdict(RAISED, RAISED) == Verdict(finished=True, first_error="raised KeyError")


def test_the_first_failure_stands():
    health = Health(3, 10, now=0)
    health.lose(2)
    health.lose(1)
    assert health.hear(Pulse(0, 3, 10, error="lost its peer", fatal=True), 0).failure.startswith("Rank 2 died")
