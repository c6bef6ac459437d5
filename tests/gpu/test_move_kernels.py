"""What only a real device shows of the shard, optimizer and min-plus kernels: 64-bit indices, graphs and streams."""

import numpy as np
import pytest

from cuda_kernels.dtypes import BFLOAT16

LARGE = 2**31 + 1001


@pytest.fixture
def xp(backend):
    """CuPy, on a device with room for the tests of large arrays."""
    pool = backend.xp.get_default_memory_pool()
    pool.free_all_blocks()
    if backend.xp.cuda.Device().mem_info[0] < 44 * 2**30:
        pytest.skip("needs 44 GiB of free device memory")
    yield backend.xp
    pool.free_all_blocks()


def all_equal(array, value):
    return bool(array.min() == value) and bool(array.max() == value)


@pytest.mark.parametrize("columns", [33, 50257])
def test_pack_and_unpack_beyond_32_bits(backend, xp, columns):
    cut = 1
    rows = 2**32 // (columns - cut) + 1
    x = (xp.arange(rows) % 251).astype(np.uint8)[:, None] + (xp.arange(columns) % 241).astype(np.uint8)
    boxes = ((0, rows), (0, cut)), ((0, rows), (cut, columns))
    flat = backend.kernels["pack"](x, boxes=boxes)
    assert xp.array_equal(flat[: rows * cut].reshape(rows, cut), x[:, :cut])
    assert xp.array_equal(flat[rows * cut :].reshape(rows, -1), x[:, cut:])
    assert xp.array_equal(backend.kernels["unpack"](flat, boxes=boxes, shape=x.shape), x)


def test_reductions_beyond_31_bits(backend, xp):
    x = xp.ones(LARGE, np.float16)
    x[-1] = 5
    total = backend.kernels["combine"](x, x, x, how="sum")
    backend.kernels["accumulate"](total, x)
    assert all_equal(total[:-1], 4)
    assert float(total[-1]) == 20
    assert float(backend.kernels["sum_of_squares"](x)[0]) == LARGE + 24


def test_adamw_beyond_31_bits(backend, xp):
    weight, gradient, first, second = (xp.full(LARGE, value, np.float32) for value in (3, 2, 0, 0))
    gradient[-1] = -2
    copy = xp.zeros(LARGE, np.float16)
    options = {"decays": [0], "lr": 1, "beta1": 0.5, "beta2": 0.75, "eps": 0, "step": 1, "max_norm": None}
    backend.kernels["adamw"]([weight], [gradient], [first], [second], [copy], xp.zeros(1), **options)
    for array in weight, copy:
        assert all_equal(array[:-1], 2)
        assert float(array[-1]) == 4


def test_min_plus_beyond_31_bits(backend, xp):
    rng = np.random.default_rng(0)
    a, b = (backend.from_host(rng.random(shape, np.float32)) for shape in ((150, 2, 10**5), (2, 150, 10**5)))
    c = backend.kernels["min_plus"](a, b)
    for row in (0, 149):
        assert xp.array_equal(c[row], (a[row, :, None] + b).min(axis=0))


def test_a_graph_replays_packing_and_reducing(backend):
    values = np.arange(24).reshape(4, 6)
    x = backend.from_host(np.zeros((4, 6), BFLOAT16))
    boxes = ((0, 4), (0, 3)), ((0, 4), (3, 6))

    def add_halves():
        flat = backend.kernels["pack"](x, boxes=boxes)
        return flat, backend.kernels["combine"](flat[:12], flat[12:], how="sum")

    backend.synchronize()
    with backend.xp.cuda.Stream(non_blocking=True) as stream:
        add_halves()
        stream.begin_capture()
        _, total = add_halves()
        graph = stream.end_capture()
        backend.copy(x, backend.from_host(values.astype(BFLOAT16)))
        graph.launch(stream)
        assert backend.to_host(total).tolist() == (values[:, :3] + values[:, 3:]).ravel().tolist()
