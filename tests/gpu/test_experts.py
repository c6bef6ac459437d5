"""Routed experts at sizes where cuBLAS picks its fast kernels. The small cases are collected with the trainer's."""

import numpy as np
import pytest

from planner import nn
from planner.runtime.check import error_limit
from support.mixtures import WEIGHTS, dense_experts, mixture, random_ids, split_plan
from support.running import assert_same_results


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("among", [range(8), [0, 1, 1, 6]], ids=["balanced", "skewed"])
def test_wide_experts_over_three_ranks(open_backends, among, dtype):
    graph, params, batch = mixture(random_ids(6, 256, 2, among), 8, width=260, inner=516, dtype=dtype)
    assert_same_results(open_backends, split_plan(graph, (3, "be")), params, batch, error_limit(graph))


def test_the_layers_run_on_cupy_arrays(backend):
    _, params, batch = mixture(random_ids(3, 5, 2, 8), 8)
    operands = [*batch.values(), *(params[name] for name in WEIGHTS)]
    found = nn.experts(*map(backend.from_host, operands))
    np.testing.assert_allclose(backend.to_host(found), dense_experts(*operands), atol=1e-5)
    np.testing.assert_array_equal(backend.to_host(nn.top_k(backend.from_host(batch["x"]), 2)), nn.top_k(batch["x"], 2))
