import numpy as np
import pytest

from cuda_kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, wide
from support.op_kernels import PLACEMENTS, assert_rounds_to, exact, normal, numeric_gradient, run

EPS = 1e-3
# shape, the types of x and of the weights, center, bias
CASES = [
    ((5, 7, 13), FLOAT32, FLOAT32, True, True),
    ((700, 13), FLOAT32, FLOAT32, True, True),
    ((13,), FLOAT32, FLOAT32, True, True),
    ((0, 13), FLOAT32, FLOAT32, True, True),
    ((50, 768), BFLOAT16, BFLOAT16, True, True),
    ((19, 2048), BFLOAT16, FLOAT32, False, False),
    ((37, 128), FLOAT16, FLOAT16, True, False),
    ((9, 5001), FLOAT32, FLOAT32, False, True),  # more than a block's registers hold
    ((3, 1026), FLOAT32, FLOAT64, True, True),
]


def statistics(x, center):
    mean = x.mean(-1, keepdims=True) * center
    return mean, (((x - mean) ** 2).mean(-1, keepdims=True) + EPS) ** -0.5


def reference(x, weight, bias, center):
    mean, rstd = statistics(x, center)
    return (x - mean) * rstd * weight + bias


def reference_gradients(dy, x, weight, center):
    """Back through each step of `reference` in turn."""
    mean, rstd = statistics(x, center)
    dvariance = (dy * weight * (x - mean)).sum(-1, keepdims=True) * -0.5 * rstd**3
    dcentered = dy * weight * rstd + dvariance * 2 * (x - mean) / x.shape[-1]
    rows = tuple(range(x.ndim - 1))
    return dcentered - dcentered.mean(-1, keepdims=True) * center, (dy * (x - mean) * rstd).sum(rows), dy.sum(rows)


@pytest.mark.parametrize("center", [True, False])
def test_the_reference_gradients_are_those_of_the_reference(center):
    dy, x, weight, bias = (normal(shape, FLOAT64, seed) for seed, shape in enumerate([(3, 5), (3, 5), 5, 5]))
    expected = (
        numeric_gradient(lambda z: reference(z, weight, bias, center), x, dy),
        numeric_gradient(lambda z: reference(x, z, bias, center), weight, dy),
        numeric_gradient(lambda z: reference(x, weight, z, center), bias, dy),
    )
    for gradient, numeric in zip(reference_gradients(dy, x, weight, center), expected, strict=True):
        assert_rounds_to(gradient, numeric, FLOAT64)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(("shape", "dtype", "weight_dtype", "center", "biased"), CASES, ids=str)
def test_norm_and_its_gradients(backend, shape, dtype, weight_dtype, center, biased, placement):
    x, grad = (normal(shape, FLOAT32) * 2 + 1).astype(dtype), normal(shape, dtype, seed=1)
    weight, bias = normal((2, shape[-1]), weight_dtype, seed=2)
    parameters = (weight, bias) if biased else (weight,)
    y, mean, rstd = run(backend, "norm", x, *parameters, placement=placement, eps=EPS, center=center)
    assert_rounds_to(y, reference(*exact(x, weight), exact(bias)[0] * biased, center), dtype)
    real = wide(dtype, weight_dtype)
    for actual, expected in zip((mean, rstd), statistics(*exact(x), center), strict=True):
        assert_rounds_to(actual, expected[..., 0], real)

    dtypes = (dtype, real, weight_dtype)[: 1 + len(parameters)]
    results = run(
        backend, "norm_backward", grad, x, weight, mean, rstd, placement=placement, center=center, dtypes=dtypes
    )
    expected = reference_gradients(*exact(grad, x, weight), center)[: len(dtypes)]
    for arguments in zip(results, expected, dtypes, strict=True):
        assert_rounds_to(*arguments)


def test_a_large_mean_does_not_swamp_the_variance(backend):
    x = normal((4, 13), FLOAT32) + np.float32(1e4)
    _, _, rstd = run(backend, "norm", x, np.ones(13, FLOAT32), eps=EPS, center=True)
    np.testing.assert_allclose(rstd, statistics(*exact(x), True)[1][:, 0], rtol=1e-4)


def test_the_bias_keeps_its_own_precision(backend):
    x, weight, bias = normal((4, 13), FLOAT32), normal(13, BFLOAT16), normal(13, FLOAT32, seed=1)
    y, _, _ = run(backend, "norm", x, weight, bias, eps=EPS, center=True)
    assert_rounds_to(y, reference(*exact(x, weight, bias), True), FLOAT32)


def test_rows_without_columns(backend):
    x, weight = np.zeros((3, 0), FLOAT32), np.zeros(0, FLOAT32)
    y, mean, rstd = run(backend, "norm", x, weight, eps=0.25, center=False)
    dx, dweight = run(backend, "norm_backward", x, x, weight, mean, rstd, center=False, dtypes=(FLOAT32, FLOAT32))
    assert (y.shape, dx.shape, dweight.shape) == ((3, 0), (3, 0), (0,))
    assert_rounds_to(rstd, [2, 2, 2], FLOAT32)
