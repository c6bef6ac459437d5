import numpy as np
import pytest
from scipy import special

from cuda_kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT64, wide
from support.op_kernels import PLACEMENTS, assert_rounds_to, exact, normal, run

START = 3


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(
    ("shape", "dtype", "label_dtype"),
    [
        ((9, 50257), BFLOAT16, INT64),
        ((5, 13, 21), BFLOAT16, INT64),
        ((40, 3), BFLOAT16, INT64),
        ((0, 21), BFLOAT16, INT64),
        ((7, 1024), FLOAT16, np.int32),
        ((40, 11), FLOAT32, INT64),
        ((5,), FLOAT64, np.int8),
    ],
    ids=str,
)
def test_statistics_and_gradient_of_a_range_of_columns(backend, shape, dtype, label_dtype, placement):
    logits, real = (normal(shape, FLOAT32) * 3).astype(dtype), wide(dtype)
    labels = np.asarray(np.random.default_rng(1).integers(0, shape[-1] + 2 * START, shape[:-1]), label_dtype)
    labels.flat[1:4] = [START, START + shape[-1] - 1, -100]
    one_hot = labels[..., None] == START + np.arange(shape[-1])
    (z,) = exact(logits)
    logsumexp, picked = run(backend, "cross_entropy_statistics", logits, labels, placement=placement, start=START)
    assert_rounds_to(logsumexp.astype(real), special.logsumexp(z, axis=-1), real)
    assert_rounds_to(picked, (z * one_hot).sum(-1), real)

    grad, of_all_ranks = normal(shape[:-1], real, seed=2), logsumexp + 0.5
    result = run(
        backend, "cross_entropy_backward", grad, logits, labels, of_all_ranks, placement=placement, start=START
    )
    assert_rounds_to(result, grad[..., None] * (np.exp(z - of_all_ranks[..., None]) - one_hot), dtype)


def test_the_probabilities_of_large_logits_sum_to_one(backend):
    logits, labels = normal((64, 50), FLOAT32) - 4000, np.zeros(64, INT64)
    logsumexp, _ = run(backend, "cross_entropy_statistics", logits, labels, start=0)
    gradient = run(backend, "cross_entropy_backward", np.ones(64, FLOAT32), logits, labels, logsumexp, start=0)
    np.testing.assert_allclose(gradient.sum(axis=1), 0, atol=1e-6)


def test_extreme_logits(backend):
    logits = normal((7, 11), FLOAT32)
    logits[0] += 1e4
    logits[1] -= 1e4
    logits[2], logits[3, :9], logits[4, 2], logits[5, 7] = -np.inf, -np.inf, np.nan, np.inf
    logits[6, :9] = np.finfo(np.float32).min
    logsumexp, _ = run(backend, "cross_entropy_statistics", logits, np.zeros(7, INT64), start=0)
    np.testing.assert_allclose(logsumexp, special.logsumexp(exact(logits)[0], axis=-1), rtol=1e-6, atol=1e-6)


def test_a_rank_without_columns_adds_nothing(backend):
    logits, labels, ones = np.zeros((3, 0), FLOAT32), np.arange(3), np.ones(3, FLOAT32)
    logsumexp, picked = run(backend, "cross_entropy_statistics", logits, labels, start=1)
    assert_rounds_to(logsumexp, np.full(3, -np.inf), FLOAT64)
    assert_rounds_to(picked, np.zeros(3), FLOAT32)
    assert run(backend, "cross_entropy_backward", ones, logits, labels, ones, start=1).shape == (3, 0)
