import numpy as np
import pytest

from cuda_kernels.dtypes import BFLOAT16, FLOAT32, FLOAT64
from support.op_kernels import normal, run


@pytest.mark.parametrize(
    ("shape", "k", "dtype", "placement"),
    [
        ((2, 3, 8), 2, FLOAT32, "dense"),
        ((5, 131), 8, BFLOAT16, "strided"),
        ((3,), 3, FLOAT32, "unaligned"),
        ((6, 1), 1, FLOAT32, "dense"),
        ((0, 4), 2, FLOAT32, "dense"),
    ],
)
def test_the_largest_come_first_and_get_the_gradient(backend, shape, k, dtype, placement):
    x = normal(shape, FLOAT32).round(1).astype(dtype)
    values, indices = run(backend, "top_k", x, k=k, placement=placement)
    np.testing.assert_array_equal(indices, np.argsort(-x.astype(FLOAT64), kind="stable")[..., :k], strict=True)
    np.testing.assert_array_equal(values, np.take_along_axis(x, indices, -1), strict=True)
    grad = normal(values.shape, dtype, 1)
    expected = np.where(indices[..., None] == np.arange(shape[-1]), grad[..., None], 0).sum(-2).astype(dtype)
    found = run(backend, "top_k_backward", grad, indices, size=shape[-1], placement=placement)
    np.testing.assert_array_equal(found, expected, strict=True)


def test_nan_is_largest_and_ties_keep_their_order(backend):
    x = np.array([[1, np.nan, np.inf, -np.inf, np.nan, 1], [-0.0, 0, -0.0, 0, 0, 0], [-np.inf] * 6], FLOAT32)
    assert run(backend, "top_k", x, k=6)[1].tolist() == [[1, 4, 2, 0, 5, 3], [*range(6)], [*range(6)]]
