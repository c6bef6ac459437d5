import pytest

from mesh import Device, DeviceManager, InputError, Stage


def test_the_stage_map_cuts_the_list_in_order():
    manager = DeviceManager([5, 3, 1, 0], local_rank=0, stage_map=[2, 2], backend="nccl")
    assert [stage.ranks for stage in manager.stages] == [(5, 3), (1, 0)]
    assert (manager.device_count, manager.stage_count, manager.local_stage) == (4, 2, 1)
    assert len({manager, DeviceManager(Device.from_ranks([5, 3, 1, 0]), 0, (2, 2), "nccl")}) == 1


def test_stages_may_differ_in_size_and_keep_names():
    manager = DeviceManager([Device(7, "head"), 1, 2, 3], 7, [1, 3], "gloo")
    assert manager.stages == (Stage([Device(7, "head")]), Stage([1, 2, 3]))
    assert [manager.stage_of(rank) for rank in manager.ranks] == [0, 1, 1, 1]
    assert len(manager.stages[1]) == 3
    assert 7 not in manager.stages[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], 0, [1], "nccl"), "at least one entry"),
        (([0], 0, [], "nccl"), "at least one entry"),
        (([0, 1], 0, [2, 0], "nccl"), "at least 1, not 0"),
        (([0, 1, 2], 0, [1, 1], "nccl"), "sums to 2, but there are 3"),
        (([0, 0], 0, [1, 1], "nccl"), "Rank 0 is repeated"),
        (([0, -1], 0, [2], "nccl"), "not -1"),
        (([0, 1], 2, [2], "nccl"), "local rank 2"),
        (([0], 0, [1], "ncl"), "Did you mean 'nccl'"),
    ],
)
def test_bad_managers_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        DeviceManager(*arguments)


def test_an_empty_stage_is_refused():
    with pytest.raises(InputError, match="at least one device"):
        Stage([])


def test_hccl_plans_but_does_not_run():
    DeviceManager([0], 0, [1], "mpi").require_runnable()
    manager = DeviceManager([0], 0, [1], "hccl")
    with pytest.raises(InputError, match="hccl"):
        manager.require_runnable()
