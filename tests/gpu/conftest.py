"""Tests in this folder run on real CUDA devices. Without one they skip, or fail when MESHPLAN_REQUIRE_GPU=1."""

import os

import pytest

from cuda_kernels import cuda_device_count, open_backend


@pytest.fixture(autouse=True, scope="module")
def require_gpu():
    if not cuda_device_count():
        if os.environ.get("MESHPLAN_REQUIRE_GPU") == "1":
            pytest.fail("MESHPLAN_REQUIRE_GPU=1, but CuPy finds no CUDA device.", pytrace=False)
        pytest.skip("needs a CUDA device")


@pytest.fixture
def open_backends():
    """Ranks are dealt round the devices, and share them when there are too few."""
    return lambda count: [open_backend("cuda", rank % cuda_device_count()) for rank in range(count)]


@pytest.fixture
def cuda_backend(backend):
    return backend
