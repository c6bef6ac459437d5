import numpy as np
import pytest


def costs(rng, shape, dtype):
    return np.where(rng.random(shape) < 0.3, np.inf, rng.standard_normal(shape)).astype(dtype)


def by_definition(a, b):
    return (a[:, :, None] + b).min(axis=1, initial=np.inf)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "batch"),
    [
        (1, 1, 1, 1),
        (3, 700, 50, 1),
        (131, 7, 250, 1),
        (25, 25, 25, 33),
        (15, 6, 23, 300),
        (1, 9, 31, 300),
        (31, 2, 1, 300),
        (2, 0, 3, 4),
        (0, 2, 3, 4),
        (2, 2, 3, 0),
    ],
)
def test_min_plus_is_exact(backend, rows, depth, columns, batch, dtype):
    rng = np.random.default_rng(0)
    a, b = costs(rng, (rows, depth, batch), dtype), costs(rng, (depth, columns, batch), dtype)
    c = backend.kernels["min_plus"](backend.from_host(a), backend.from_host(b))
    np.testing.assert_array_equal(backend.to_host(c), by_definition(a, b), strict=True)


def test_min_plus_reads_views_of_either_precision(backend):
    def operands(xp, a, b):
        return a.transpose(2, 1, 0)[::-1], xp.broadcast_to(b[:, ::2], (5, 4, 3))

    rng = np.random.default_rng(1)
    for dtype in (np.float32, np.float64):
        a, b = costs(rng, (3, 5, 6), np.float32), costs(rng, (5, 8, 1), dtype)
        c = backend.kernels["min_plus"](*operands(backend.xp, backend.from_host(a), backend.from_host(b)))
        np.testing.assert_array_equal(backend.to_host(c), by_definition(*operands(np, a, b)), strict=True)


def test_min_plus_with_64_bit_indices(cuda_backend, monkeypatch):
    monkeypatch.setattr("cuda_kernels.gpu.minplus._NARROW_INDEX_LIMIT", 0)
    a = costs(np.random.default_rng(2), (19, 19, 257), np.float32)
    c = cuda_backend.kernels["min_plus"](cuda_backend.from_host(a), cuda_backend.from_host(a))
    np.testing.assert_array_equal(cuda_backend.to_host(c), by_definition(a, a))


def test_shapes_that_do_not_meet_are_refused(backend):
    a = backend.from_host(np.zeros((2, 3, 4)))
    with pytest.raises(ValueError, match="cannot multiply"):
        backend.kernels["min_plus"](a, a)
