import numpy as np
import pytest
from scipy import special

from cuda_kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from support.op_kernels import PLACEMENTS, assert_rounds_to, exact, normal, numeric_gradient, run

CASES = [
    ((5, 7, 13), FLOAT32),
    ((9, 200), BFLOAT16),
    ((3, 1032), FLOAT16),
    ((2, 40001), FLOAT32),  # more than a block's registers hold
    ((13,), FLOAT64),
    ((0, 13), FLOAT32),
]


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(("shape", "dtype"), CASES, ids=str)
def test_softmax_and_its_gradient(backend, shape, dtype, placement):
    x, grad = normal(shape, dtype), normal(shape, dtype, seed=1)
    y = run(backend, "softmax", x, placement=placement)
    assert_rounds_to(y, special.softmax(exact(x)[0], axis=-1), dtype)
    dy, p = exact(grad, y)
    expected = dy * p - p * (dy * p).sum(-1, keepdims=True)
    assert_rounds_to(run(backend, "softmax_backward", grad, y, placement=placement), expected, dtype)


def test_the_gradient_is_that_of_softmax(backend):
    x, grad = normal((2, 13), FLOAT64), normal((2, 13), FLOAT64, seed=1)
    expected = numeric_gradient(lambda z: np.exp(z) / np.exp(z).sum(-1, keepdims=True), x, grad)
    assert_rounds_to(run(backend, "softmax_backward", grad, run(backend, "softmax", x)), expected, FLOAT64)


def test_large_masked_and_missing_scores(backend):
    x = normal((5, 13), FLOAT32)
    x[0] += 1e4
    x[1] -= 1e4
    x[2, 1:], x[3], x[4, 5] = -np.inf, -np.inf, np.nan
    expected = np.concatenate([special.softmax(exact(x[:3])[0], axis=-1), np.full((2, 13), np.nan)])
    assert_rounds_to(run(backend, "softmax", x), expected, FLOAT32)


def test_rows_without_columns(backend):
    x = np.zeros((3, 0), FLOAT32)
    assert run(backend, "softmax", x).shape == run(backend, "softmax_backward", x, x).shape == (3, 0)
