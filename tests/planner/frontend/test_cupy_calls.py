"""Model code that calls CuPy by name is traced, with or without a device, and CuPy is left as it was."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mesh.errors import InputError
from planner.frontend.tracing import Spec, trace
from support.running import run_unsharded
from support.tracing import random_arrays

cupy = pytest.importorskip("cupy")
imported_tanh = cupy.tanh


def model(xp, tanh, w, x):
    x = tanh(xp.matmul(xp.asarray(x, dtype=xp.float64), w)) + xp.cos(xp.arange(4)) * xp.ones((2, 1))
    x = xp.concatenate([xp.where(x > 0, x, 0), xp.einsum("bi,ji->bj", x, w)], axis=1)
    return xp.sum(xp.maximum(x, 0.1), axis=1).mean() + xp.linalg.norm(w)


def test_cupy_code_gives_numpys_result():
    w, x = random_arrays((3, 4), (2, 3))
    graph = trace(lambda w, x: model(cupy, imported_tanh, w, x), w, x)
    assert run_unsharded(graph, w, x)[0]["loss"] == pytest.approx(model(np, np.tanh, w, x))


def test_the_array_module_is_that_of_the_example_arrays():
    modules = []
    trace(lambda _, x: modules.append(cupy.get_array_module(x)) or x, {}, np.ones(2))
    assert modules == [np]


def test_cupy_is_restored_after_a_refusal():
    before = dict(vars(cupy))
    with pytest.raises(InputError, match="test_cupy_calls.py.*cupy.asnumpy cannot be traced"):
        trace(lambda _, x: cupy.asnumpy(x), {}, Spec((2,)))
    assert all(vars(cupy)[name] is value for name, value in before.items())


def test_other_threads_reach_cupys_own_functions(monkeypatch):
    monkeypatch.setattr(cupy, "arange", lambda count: f"CuPy's {count}")
    seen = []
    with ThreadPoolExecutor(1) as pool:
        trace(lambda _, x: seen.append(pool.submit(cupy.arange, 3).result()) or x, {}, Spec((2,)))
    assert seen == ["CuPy's 3"]
