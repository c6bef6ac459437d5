import numpy as np
import pytest

from cuda_kernels.dtypes import BFLOAT16, FLOAT32, FLOAT64, wide
from support.op_kernels import PLACEMENTS, assert_rounds_to, exact, normal, run


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(
    ("shape", "table_batch", "dtype"),
    [
        ((2, 5, 3, 16), 1, BFLOAT16),
        ((2, 5, 3, 16), 2, BFLOAT16),
        ((2, 300, 9, 14), 1, FLOAT32),
        ((1, 1, 1, 2), 1, FLOAT64),
        ((2, 5, 0, 16), 1, BFLOAT16),
        ((0, 5, 3, 16), 0, BFLOAT16),
    ],
    ids=str,
)
def test_rotary_turns_each_pair_as_a_complex_number(backend, shape, table_batch, dtype, placement, inverse):
    x, angles = normal(shape, dtype), normal((table_batch, shape[1], shape[3] // 2), wide(dtype), seed=1)
    tables = np.cos(angles), np.sin(angles)
    (first, second), (cos, sin) = np.split(exact(x)[0], 2, axis=-1), exact(*tables)
    turned = (first + 1j * second) * (cos + (-1j if inverse else 1j) * sin)[:, :, None]
    result = run(backend, "rotary", x, *tables, placement=placement, inverse=inverse)
    assert_rounds_to(result, np.concatenate([turned.real, turned.imag], axis=-1), dtype)
