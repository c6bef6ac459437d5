"""Runs an op kernel on host arrays, placed on the device in awkward ways, and judges its results."""

import numpy as np

from cuda_kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, is_float

PLACEMENTS = ["dense", "unaligned", "strided"]
# One rounding of the result, and what the arithmetic before it may lose relative to the largest result.
_ROUNDING = {FLOAT64: 2**-53, FLOAT32: 2**-24, FLOAT16: 2**-11, BFLOAT16: 2**-8}
_ARITHMETIC = {FLOAT64: 1e-13, FLOAT32: 3e-6, FLOAT16: 3e-6, BFLOAT16: 3e-6}


def normal(shape, dtype, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def exact(*arrays):
    return [np.asarray(array).astype(np.float64) for array in arrays]


def place(backend, array, placement):
    """The array on the device: dense, one element past an aligned address, or as every other row of a wider array."""
    if placement == "dense":
        return backend.from_host(array)
    if placement == "unaligned" or not array.ndim:
        padded = np.concatenate([np.ones(1, array.dtype), array.reshape(-1)])
        return backend.from_host(padded)[1:].reshape(array.shape)
    wider = np.ones((*array.shape[:-1], 2, array.shape[-1]), array.dtype)
    wider[..., 1, :] = array
    return backend.from_host(wider)[..., 1, :]


def run(backend, name, *arrays, placement="dense", **attributes):
    """The kernel's results on the host. Fails if it changes an input or returns anything but arrays."""
    placed = [place(backend, np.asarray(array), placement) for array in arrays]
    results = backend.kernels[name](*placed, **attributes)
    for array, after in zip(arrays, placed, strict=True):
        assert backend.to_host(after).tobytes() == np.asarray(array).tobytes()
    listed = results if isinstance(results, tuple) else (results,)
    assert all(isinstance(result, backend.xp.ndarray) for result in listed)
    on_host = tuple(map(backend.to_host, listed))
    return on_host if isinstance(results, tuple) else on_host[0]


def assert_rounds_to(actual, expected, dtype):
    """`actual` is the float64 reference rounded once, so arithmetic in a 16-bit type fails. Integers are equal."""
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (dtype, expected.shape)
    if not is_float(dtype):
        np.testing.assert_array_equal(actual, expected)
        return
    actual, expected = exact(actual, expected)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    subnormal = 2**-25 if dtype == FLOAT16 else 0
    np.testing.assert_allclose(actual, expected, rtol=_ROUNDING[dtype], atol=_ARITHMETIC[dtype] * largest + subnormal)


def numeric_gradient(function, x, grad):
    """The gradient of sum(function(x) * grad), by complex steps: exact to rounding, and no derivative by hand."""
    gradient = np.zeros(x.shape)
    for index in np.ndindex(x.shape):
        stepped = x.astype(np.complex128)
        stepped[index] += 1e-30j
        gradient[index] = (function(stepped).imag * grad).sum() * 1e30
    return gradient
