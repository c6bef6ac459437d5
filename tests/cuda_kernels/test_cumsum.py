import pytest

from cuda_kernels.dtypes import BFLOAT16, FLOAT32, INT64
from support.op_kernels import assert_rounds_to, exact, normal, run


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16, INT64], ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 70), (1,), (0, 3), (3, 0)], ids=str)
def test_running_sums_in_both_directions(backend, shape, dtype):
    x = (10 * normal(shape, FLOAT32)).astype(dtype)
    (wide,) = exact(x)
    assert_rounds_to(run(backend, "cumsum", x, reverse=False), wide.cumsum(-1), dtype)
    backwards = wide[..., ::-1].cumsum(-1)[..., ::-1]
    assert_rounds_to(run(backend, "cumsum", x, reverse=True, placement="strided"), backwards, dtype)
