"""Checks a traced function against the same function run eagerly."""

import numpy as np

from planner.frontend.tracing import trace
from support.running import run_unsharded

STEP = 1e-6


def random_arrays(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape) for shape in shapes]


def weighted_sum(function, weights):
    """A loss in which every element of the function's result counts differently, and that result."""

    def loss(params, batch):
        result = function(*params, *batch)
        return (result * weights).sum(), result

    return loss


def check_function(function, params, batch=()):
    """Compares the value and dtype with eager NumPy, and the gradients with central differences."""
    expected = np.asarray(function(*params, *batch))
    loss = weighted_sum(function, *random_arrays(expected.shape, seed=1))
    graph = trace(loss, params, batch)
    outputs, gradients = run_unsharded(graph, params, batch)
    assert (outputs["output.1"].shape, outputs["output.1"].dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(outputs["output.1"], expected, rtol=1e-9, atol=1e-12)
    for index, (param, direction) in enumerate(zip(params, random_arrays(*map(np.shape, params), seed=2), strict=True)):
        ahead, behind = (
            loss([*params[:index], np.asarray(param + step * direction), *params[index + 1 :]], batch)[0]
            for step in (STEP, -STEP)
        )
        slope = np.sum(gradients.get(str(index), 0) * direction)
        np.testing.assert_allclose(slope, (ahead - behind) / (2 * STEP), rtol=1e-5, atol=1e-6)
    return graph
