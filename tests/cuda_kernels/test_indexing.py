import numpy as np
import pytest

from cuda_kernels.dtypes import BFLOAT16, BOOL, FLOAT32, FLOAT64, INT64
from support.op_kernels import PLACEMENTS, assert_rounds_to, exact, normal, run


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(
    ("axis", "start", "step", "length"),
    [(2, 8, 1, 8), (2, 1, 3, 5), (1, 4, -1, 5), (1, 4, -2, 2), (0, 2, -5, 1), (2, 0, -1, 0), (0, 3, 1, 0)],
)
def test_slice_and_its_gradient(backend, axis, start, step, length, placement):
    x, picked = normal((3, 5, 16), FLOAT32), start + step * np.arange(length)
    where = {"placement": placement, "axis": axis, "start": start, "step": step}
    part = run(backend, "slice", x, length=length, **where)
    np.testing.assert_array_equal(part, x.take(picked, axis), strict=True)
    kept = np.isin(np.indices(x.shape)[axis], picked)
    spread = run(backend, "slice_backward", part, size=x.shape[axis], **where)
    np.testing.assert_array_equal(spread, x * kept, strict=True)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", [BFLOAT16, INT64], ids=str)
def test_concatenate(backend, dtype, axis, placement):
    whole = (normal((24, 24), FLOAT64) * 2**58).astype(dtype)
    pieces = np.split(whole, [8, 8, 16, 19], axis)
    np.testing.assert_array_equal(
        run(backend, "concatenate", *pieces, placement=placement, axis=axis), whole, strict=True
    )


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(
    ("rows", "width", "dtype", "ids_shape", "ids_dtype"),
    [
        (11, 24, BFLOAT16, (3, 70), INT64),
        (11, 5, FLOAT32, (9,), np.uint8),
        (11, 3, BOOL, (9,), np.int32),
        (11, 24, BFLOAT16, (), INT64),
        (0, 24, BFLOAT16, (4,), INT64),
        (11, 24, BFLOAT16, (2, 0), INT64),
        (11, 0, BFLOAT16, (4,), INT64),
    ],
    ids=str,
)
def test_embedding_gives_zeros_for_rows_held_elsewhere(backend, rows, width, dtype, ids_shape, ids_dtype, placement):
    whole = normal((20, width), FLOAT32).clip(0).astype(dtype)
    whole[:4] = whole[4 + rows :] = 0
    ids = np.asarray(np.random.default_rng(1).integers(0, 20, ids_shape), ids_dtype)
    result = run(backend, "embedding", whole[4 : 4 + rows], ids, placement=placement, start=4)
    np.testing.assert_array_equal(result, whole[ids], strict=True)


def check_embedding_backward(backend, ids, rows, width, source, dtype, placement="dense"):
    grad = normal((*ids.shape, width), source)
    result = run(backend, "embedding_backward", grad, ids, placement=placement, start=2, rows=rows, dtype=dtype)
    one_hot = np.arange(2, 2 + rows)[:, None] == ids.reshape(-1)
    assert_rounds_to(result, one_hot @ exact(grad)[0].reshape(ids.size, width), dtype)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(
    ("ids_shape", "rows", "width"),
    [((3, 50), 30, 8), ((17,), 30, 5), ((), 30, 8), ((0, 3), 30, 8), ((9,), 0, 8), ((9,), 30, 0)],
    ids=str,
)
def test_embedding_backward(backend, ids_shape, rows, width, placement):
    ids = np.asarray(np.random.default_rng(1).integers(-3, 40, ids_shape))
    check_embedding_backward(backend, ids, rows, width, BFLOAT16, FLOAT32, placement)


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT64], ids=str)
@pytest.mark.parametrize("tokens", [32, 256, 257, 4100])
def test_embedding_backward_with_frequent_ids(backend, tokens, dtype):
    skewed = np.random.default_rng(2).zipf(1.5, tokens).astype(np.int32)
    for ids in skewed, np.full_like(skewed, 5):
        check_embedding_backward(backend, ids, 50, 8, dtype, dtype)


def test_embedding_backward_gives_the_same_bits_every_time(backend):
    ids, grad = np.random.default_rng(3).integers(0, 7, 3000), normal((3000, 32), BFLOAT16)
    first, second = (run(backend, "embedding_backward", grad, ids, start=0, rows=7, dtype=FLOAT32) for _ in range(2))
    np.testing.assert_array_equal(first, second)
