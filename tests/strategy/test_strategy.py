import copy

import numpy as np
import pytest

from mesh import InputError
from strategy import Strategy


def test_inputs_equal_lists_and_tuples():
    strategy = Strategy(stage=1, inputs=[[2, 4], [2, 2]])
    assert (strategy.stage, strategy.input_count) == (1, 2)
    for same in ([[2, 4], [2, 2]], ((2, 4), (2, 2)), [(2, 4), (2, 2)]):
        assert strategy.inputs == same
        assert not strategy.inputs != same  # noqa: SIM202
    assert strategy.inputs[0] == [2, 4]
    assert strategy.inputs != [[2, 4], [2, 1]]
    assert repr(strategy) == "Strategy(stage=1, inputs=[[2, 4], [2, 2]])"


def test_equal_means_the_same_stage_and_slices():
    strategy = Strategy(1, [[2, 4], [2, 2]])
    alike = [Strategy(1, ((2, 4), (2, 2))), Strategy(np.int64(1), np.array([[2, 4], [2, 2]])), copy.deepcopy(strategy)]
    assert {strategy, *alike} == {strategy}
    assert strategy not in (Strategy(0, strategy.inputs), Strategy(1, [[2, 4]]), Strategy(1, [[2, 2], [2, 4]]))


@pytest.mark.parametrize(
    ("stage", "inputs", "cause"),
    [
        (-1, [[1]], "stage"),
        (True, [[1]], "stage"),
        (0, [[0]], "at least 1"),
        (0, [[2.0]], "whole number"),
        (0, [2, 4], "Expected a list"),
        (0, "24", "for each input"),
        (0, None, "for each input"),
    ],
)
def test_bad_strategies_are_refused(stage, inputs, cause):
    with pytest.raises(InputError, match=cause):
        Strategy(stage, inputs)
