"""The launch layer and `common.cuh`, and the faults that the emulator must catch."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from cuda_kernels import launch
from support.emulator import emulated_backends
from support.emulator_memory import DeviceFault

SOURCE = """
#include "common.cuh"
template <typename To, typename From> __global__ void cast(To* to, const From* __restrict__ from, int64 count) {
    for (int64 i = 8 * global_thread(); i < count; i += 8 * grid_threads()) store(to + i, load<8>(from + i));
}
__global__ void row_statistics(float* sums, float* maxima, const float* x) {
    const float value = x[global_thread()];
    const float sum = block_reduce(value, Sum{}), most = block_reduce(value, Max{});
    if (threadIdx.x == blockDim.x - 1) sums[blockIdx.x] = sum, maxima[blockIdx.x] = most;
}
template <bool BARRIER> __global__ void reverse(float* x) {
    dynamic_shared<float>()[threadIdx.x] = x[global_thread()];
    if (BARRIER) __syncthreads();
    x[global_thread()] = dynamic_shared<float>()[blockDim.x - 1 - threadIdx.x];
}
__global__ void echo(double* out, const float* absent, int64 a, double b, bool c, int d, float e, Values<int64, 2> f) {
    const double all[] = {double(absent == nullptr), double(a), b, double(c), double(d), e, double(f[0] - f[1])};
    atomicAdd(out + threadIdx.y, all[threadIdx.y]);
}
__global__ void diverge(float* x) {
    if (threadIdx.x < 16) __syncthreads();
    else *x = __shfl_xor_sync(FULL_WARP, 1.0f, 1);
}
"""
FLOAT32 = np.dtype(np.float32)


def kernel(name, *template):
    return launch.generated_kernel(SOURCE, name, *template)


@pytest.fixture
def devices():
    devices = emulated_backends(2)
    with devices[0].activate():
        yield devices


@pytest.mark.parametrize("narrow", [bfloat16, np.float16])
def test_narrow_floats_round_as_numpy_does(cuda_backend, narrow):
    rng = np.random.default_rng(0)
    values = (rng.standard_normal(4096) * 10.0 ** rng.integers(-9, 6, 4096)).astype(np.float32)
    values[:8] = [np.nan, np.inf, -np.inf, 0, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 3.4e38]
    rounded, widened = launch.empty(4096, narrow), launch.empty(4096, FLOAT32)
    kernel("cast", rounded.dtype, FLOAT32)(2, 64, rounded, cuda_backend.from_host(values), 4096)
    kernel("cast", FLOAT32, rounded.dtype)(2, 64, widened, rounded, 4096)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(cuda_backend.to_host(widened), values.astype(narrow).astype(np.float32))


@pytest.mark.parametrize("threads", [32, 96, 1024])
def test_block_reductions(cuda_backend, threads):
    values = np.random.default_rng(0).integers(-99, 99, (3, threads)).astype(np.float32)
    values[2, 5] = np.nan
    sums, maxima = launch.empty(3, FLOAT32), launch.empty(3, FLOAT32)
    kernel("row_statistics")(3, threads, sums, maxima, cuda_backend.from_host(values))
    np.testing.assert_array_equal(cuda_backend.to_host(sums), values.sum(1))
    np.testing.assert_array_equal(cuda_backend.to_host(maxima), values.max(1))


def test_dynamic_shared_memory_beyond_48_kilobytes(cuda_backend):
    values = np.arange(256, dtype=np.float32).reshape(2, 128)
    x = cuda_backend.from_host(values)
    kernel("reverse", True)(2, 128, x, shared_bytes=60_000)
    np.testing.assert_array_equal(cuda_backend.to_host(x), values[:, ::-1])


def test_every_kind_of_argument_arrives(cuda_backend):
    out = cuda_backend.from_host(np.zeros(7))
    pair = launch.by_value([9, 2], np.int64)
    kernel("echo")((1, 1, 2), (1, 7), out, None, 2**40, 0.1, True, np.int32(-3), np.float32(0.5), pair)
    assert (cuda_backend.to_host(out) / 2).tolist() == [1, 2**40, 0.1, 1, -3, 0.5, 7]


def test_a_missing_barrier_changes_the_result(devices):
    x = devices[0].from_host(np.ones(128, np.float32))
    kernel("reverse", False)(1, 128, x, shared_bytes=512)
    assert np.isnan(devices[0].to_host(x)).any()


@pytest.mark.parametrize(
    ("message", "mistake"),
    [
        ("misaligned", lambda cast, x, _: cast(1, 1, x, x[1:], 8)),
        ("null pointer", lambda cast, x, _: cast(1, 1, x, None, 8)),
        ("outside the allocation", lambda cast, x, _: cast(1, 1, launch.empty(7, FLOAT32), x, 8)),
        ("Argument 2", lambda cast, x, _: cast(1, 1, x, x, np.int32(8))),
        ("takes 3 arguments", lambda cast, x, _: cast(1, 1, x, x)),
        ("refuses a grid", lambda cast, x, _: cast((1, 65536), 1, x, x, 8)),
        ("host array", lambda cast, x, _: cast(1, 1, x, np.ones(8, np.float32), 8)),
        ("dynamic shared", lambda _, x, __: kernel("reverse", True)(1, 32, x, shared_bytes=64)),
        ("deadlock", lambda _, x, __: kernel("diverge")(1, 32, x)),
        ("memory of device 1", lambda cast, x, foreign: cast(1, 1, x, foreign.reshape(4, 8)[1], 8)),
        ("memory of device 1", lambda _, x, foreign: launch.address(foreign)),
        ("memory of device 1", lambda _, x, foreign: x + foreign),
        ("memory of device 1", lambda _, x, foreign: foreign.copy()),
        ("memory of device 1", lambda _, x, foreign: foreign.astype(np.float64)),
        ("memory of device 1", lambda _, x, foreign: foreign.reshape(4, 8).T.reshape(-1)),
        ("memory of device 1", lambda _, x, foreign: x.__setitem__(..., foreign)),
        ("memory of device 1", lambda _, x, foreign: launch.array_module().concatenate([x, foreign])),
        ("host ndarray", lambda _, x, __: x * np.ones(32)),
    ],
)
def test_the_emulator_catches(devices, message, mistake):
    cast = kernel("cast", FLOAT32, FLOAT32)
    x, foreign = (device.from_host(np.ones(32, np.float32)) for device in devices)
    with pytest.raises(DeviceFault, match=message):
        mistake(cast, x, foreign)
    y = launch.empty(32, FLOAT32)
    cast(1, 32, y, devices[0].from_host(foreign), 32)
    assert devices[0].to_host(y).tolist() == [1] * 32, "a fault must leave the emulator usable"
