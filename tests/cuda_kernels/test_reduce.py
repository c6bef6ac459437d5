from itertools import combinations

import numpy as np
import pytest

from cuda_kernels.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT64, UINT64
from support.op_kernels import PLACEMENTS, assert_rounds_to, exact, normal, run

REFERENCES = {"sum": np.sum, "max": np.max, "min": np.min}


def check(backend, x, how, axes, dtype, placement="dense"):
    result = run(backend, "reduce", x, placement=placement, how=how, axes=axes, dtype=dtype)
    source = x if x.dtype.kind in "iub" else exact(x)[0]
    assert_rounds_to(result, REFERENCES[how](source, axis=axes, keepdims=True), dtype)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("shape", [(3, 5, 2, 8), (7, 1, 3), ()], ids=str)
def test_sums_over_every_choice_of_axes(backend, shape, placement):
    for count in range(len(shape) + 1):
        for axes in combinations(range(len(shape)), count):
            check(backend, normal(shape, FLOAT32), "sum", axes, FLOAT32, placement)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((1100, 72), (0,)), ((9001, 3), (0,)), ((80000,), (0,)), ((2, 9001), (1,)), ((2, 1100, 64), (1,))],
    ids=str,
)
def test_long_sums_accumulate_wide(backend, shape, axes):
    check(backend, abs(normal(shape, BFLOAT16)), "sum", axes, BFLOAT16)


@pytest.mark.parametrize(("source", "dtype"), [(FLOAT16, FLOAT32), (FLOAT32, FLOAT64)], ids=str)
def test_sums_into_a_wider_type(backend, source, dtype):
    check(backend, normal((33, 24), source), "sum", (0,), dtype)


@pytest.mark.parametrize("how", ["max", "min"])
def test_extremes_propagate_nan_and_infinities(backend, how):
    x = normal((5, 40), FLOAT32)
    x[0, 17], x[1], x[2], x[3] = np.nan, -np.inf, np.inf, -abs(x[3])
    for axes in (0,), (1,):
        check(backend, x, how, axes, FLOAT32)


def test_integers_are_exact(backend):
    check(backend, normal((9, 16), FLOAT32) > 0, "sum", (0, 1), FLOAT32)
    check(backend, np.full((300, 3), 127, np.int8), "sum", (0,), INT64)
    check(backend, 2**60 + np.arange(15).reshape(5, 3), "min", (1,), INT64)
    check(backend, np.array([3, 2**63 + 1, 5], UINT64), "max", (0,), UINT64)


@pytest.mark.parametrize(
    ("how", "dtype", "identity"),
    [("sum", FLOAT32, 0), ("max", BFLOAT16, -np.inf), ("min", np.dtype(np.int32), 2**31 - 1), ("max", BOOL, False)],
)
def test_an_empty_reduction_gives_the_identity(backend, how, dtype, identity):
    x = np.zeros((3, 0), dtype)
    assert_rounds_to(run(backend, "reduce", x, how=how, axes=(1,), dtype=dtype), np.full((3, 1), identity), dtype)
    assert run(backend, "reduce", x, how=how, axes=(0,), dtype=dtype).shape == (1, 0)
