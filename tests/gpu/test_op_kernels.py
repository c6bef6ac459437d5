"""What only a device can check of the op kernels: tensors of more than 2**32 elements, and capture in a CUDA graph."""

import numpy as np
import pytest

from cuda_kernels import open_backend
from cuda_kernels.dtypes import BFLOAT16, FLOAT32
from support.op_kernels import exact, normal

HOST = open_backend("cpu").kernels
PERIOD, SEED = 7, np.array([1, 2])


def affine(m, x, y):
    return x * y + 1


def calls(x, labels, place, first_row=0):
    """For each kernel, a call whose results' rows depend on the same rows of `x` and `labels` alone."""
    rows, width = x.shape
    weight, table = place(normal(width, BFLOAT16, seed=1)), place(normal((PERIOD, width), BFLOAT16, seed=2))
    ones, seed, turn = place(np.ones(rows, FLOAT32)), place(SEED), place(normal((1, 1, width // 2), FLOAT32))
    heads, spans = x[:, None, None, : width // 2 * 2], ((first_row, rows, width), (0, width, 1))
    return {
        "elementwise": ((x, weight[None]), {"formula": affine, "dtypes": (BFLOAT16,), "shape": x.shape}),
        "reduce": ((x,), {"how": "sum", "axes": (1,), "dtype": FLOAT32}),
        "slice_backward": ((x[:, 8:],), {"axis": 1, "start": 0, "step": 1, "size": width}),
        "concatenate": ((x[:, 8:], x[:, :8]), {"axis": 1}),
        "embedding": ((table, labels), {"start": 0}),
        "softmax": ((x,), {}),
        "softmax_backward": ((x, x), {}),
        "norm": ((x, weight, weight), {"eps": 1e-5, "center": True}),
        "norm_backward": ((x, x, weight, ones, ones), {"center": True, "dtypes": (BFLOAT16, FLOAT32)}),
        "rotary": ((heads, turn, turn), {"inverse": False}),
        "dropout": ((x, seed), {"rate": 0.5, "salt": 1, "spans": spans}),
        "cross_entropy_statistics": ((x, labels), {"start": 0}),
        "cross_entropy_backward": ((ones, x, labels, ones), {"start": 0}),
    }


def first_result(kernels, name, call):
    results = kernels[name](*call[0], **call[1])
    return results[0] if isinstance(results, tuple) else results


def assert_near(actual, expected, name):
    actual, expected = exact(actual, expected)
    np.testing.assert_allclose(actual, expected, rtol=2**-7, atol=1e-5 * abs(expected).max(), err_msg=name)


@pytest.mark.parametrize("width", [1024, 1023])
def test_rows_past_four_billion_elements(backend, width):
    pool = backend.xp.get_default_memory_pool()
    pool.free_all_blocks()
    if backend.xp.cuda.Device().mem_info[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free device memory")
    rows, pattern = 2**32 // width + 100, normal((PERIOD, width), BFLOAT16)
    labels = np.arange(rows) % PERIOD
    x = backend.kernels["embedding"](backend.from_host(pattern), backend.from_host(labels), start=0)
    ranges = [slice(first, first + 50) for first in (0, 2**31 // width - 25, 2**32 // width - 25, rows - 50)]

    for name, call in calls(x, backend.from_host(labels), backend.from_host).items():
        result = first_result(backend.kernels, name, call)
        for part in ranges:
            twin = calls(pattern[labels[part]], labels[part], np.asarray, part.start)[name]
            assert_near(backend.to_host(result[part]), first_result(HOST, name, twin), name)
        del result
        pool.free_all_blocks()

    by_label = np.bincount(labels)[:, None] * exact(pattern)[0]
    column_sums = backend.kernels["reduce"](x, how="sum", axes=(0,), dtype=FLOAT32)
    assert_near(backend.to_host(column_sums)[0], by_label.sum(0), "reduce")
    gathered = backend.kernels["embedding_backward"](x, backend.from_host(labels), start=0, rows=PERIOD, dtype=FLOAT32)
    assert_near(backend.to_host(gathered), by_label, "embedding_backward")


def test_a_captured_graph_follows_its_inputs(backend):
    labels, before, after = np.arange(300) % PERIOD, normal((300, 64), BFLOAT16), normal((300, 64), BFLOAT16, seed=3)
    scatter = {"start": 0, "rows": PERIOD, "dtype": FLOAT32}
    twins = calls(after, labels, np.asarray) | {"embedding_backward": ((after, labels), scatter)}
    with backend.xp.cuda.Stream(non_blocking=True) as stream:
        x, ids = backend.from_host(before), backend.from_host(labels)
        work = calls(x, ids, backend.from_host) | {"embedding_backward": ((x, ids), scatter)}
        for name, call in work.items():
            x.set(before)
            first_result(backend.kernels, name, call)  # compiles
            stream.begin_capture()
            result = first_result(backend.kernels, name, call)
            graph = stream.end_capture()
            x.set(after)
            graph.launch(stream)
            assert_near(backend.to_host(result), first_result(HOST, name, twins[name]), name)
