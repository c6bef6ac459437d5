"""Model code on real CuPy arrays, traced and eager, gives what it gives on NumPy."""

import numpy as np
import pytest

from planner import nn
from planner.frontend.tracing import trace
from support.running import run_unsharded
from support.tracing import random_arrays

TOKENS = np.arange(12).reshape(2, 6) % 5


def model(xp, params, tokens):
    table, scale = params
    angles = xp.outer(xp.arange(6), xp.linspace(0.1, 1, 4)).astype(xp.float32)
    x = nn.rms_norm(nn.embedding(table, tokens), scale).reshape(2, 6, 2, 8)
    x = nn.rotary(x, xp.cos(angles), xp.sin(angles))
    x = xp.full(16, 0.5, xp.float32) * nn.attention(x, x, x, causal=True).reshape(2, 6, 16)
    x = xp.where(xp.arange(16) < 12, nn.swiglu(x, nn.softmax(x)), xp.tanh(x))
    return nn.cross_entropy(nn.linear(x, table), tokens)


def test_cupy_arrays_give_numpys_loss():
    cupy = pytest.importorskip("cupy")
    params = [array.astype(np.float32) for array in random_arrays((5, 16), (16,))]
    on_device = [cupy.asarray(array) for array in params], cupy.asarray(TOKENS)
    expected = pytest.approx(model(np, params, TOKENS), rel=1e-4)
    graph = trace(lambda params, tokens: model(cupy.get_array_module(tokens), params, tokens), *on_device)
    assert run_unsharded(graph, params, TOKENS)[0]["loss"] == expected
    assert float(model(cupy, *on_device)) == expected
