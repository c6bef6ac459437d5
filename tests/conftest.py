"""Fixtures that run one test body on NumPy and on emulated CUDA. `gpu/conftest.py` replaces them with real devices."""

import pytest

import support.cublas  # noqa: F401  (emulated devices multiply matrices through this stand-in)
from cuda_kernels import open_backend
from support.emulator import emulated_backends


@pytest.fixture(params=["numpy", "emulated"])
def open_backends(request):
    """A function that opens a backend for each of `count` ranks."""
    if request.param == "emulated":
        return emulated_backends
    return lambda count: [open_backend("cpu") for _ in range(count)]


@pytest.fixture
def backend(open_backends):
    """One backend, active throughout the test."""
    (backend,) = open_backends(1)
    with backend.activate():
        yield backend


@pytest.fixture
def cuda_backend():
    """Like `backend`, for what NumPy has no part in."""
    (backend,) = emulated_backends(1)
    with backend.activate():
        yield backend
