import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

from cuda_kernels import backend as backend_module
from cuda_kernels import compiler, open_backend
from mesh.errors import InputError
from support.emulator import emulated_backends


def test_every_kernel_has_a_twin():
    assert set(open_backend("cpu").kernels) == set(emulated_backends(1)[0].kernels) >= {"pack", "adamw", "min_plus"}


def test_the_cpu_backend_does_not_import_cupy():
    code = "import sys, cuda_kernels.transport; cuda_kernels.open_backend('cpu'); print('cupy' in sys.modules)"
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).strip() == "False"


@pytest.mark.parametrize("shape", [(), (0, 2), (3, 4)])
@pytest.mark.parametrize("dtype", [bfloat16, np.int64])
def test_copies_are_fresh_and_contiguous(open_backends, shape, dtype):
    first, second = open_backends(2)
    values = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    original = first.from_host(values.T)
    copy = second.from_host(original.T)
    on_host = first.to_host(original.T)
    with first.activate():
        original[...] = 9
    assert original.flags.c_contiguous
    assert copy.flags.c_contiguous
    for result in (second.to_host(copy), on_host, values):
        assert (result.shape, result.dtype) == (shape, dtype)
        assert result.ravel().tolist() == list(range(values.size))


@pytest.mark.parametrize(
    ("devices", "request_", "message"),
    [(0, ("cuda",), "NVIDIA driver"), (2, ("cuda", 2), "this machine has 2"), (0, ("cude",), "Did you mean 'cuda'")],
)
def test_a_missing_device_is_an_input_error(monkeypatch, devices, request_, message):
    monkeypatch.setattr(backend_module, "cuda_device_count", lambda: devices)
    with pytest.raises(InputError, match=message):
        open_backend(*request_)


def test_binaries_are_built_once_and_again_when_damaged(tmp_path):
    path = tmp_path / "cache" / "kernel"
    assert compiler.cached(path, lambda: b"first") == compiler.cached(path, lambda: b"second") == b"first"
    path.write_bytes(path.read_bytes()[:-1])
    assert compiler.cached(path, lambda: b"third") == b"third"
    assert compiler.cached(path / "under a file", lambda: b"fourth") == b"fourth"


def test_a_compile_error_carries_the_log():
    pytest.importorskip("cupy")
    with pytest.raises(compiler.CompileError, match='"missing" is undefined'):
        compiler.compile_kernel("__global__ void broken() { missing(); }", "broken", 90)
