import numpy as np
import pytest

from cuda_kernels.cpu import opaque
from mesh.errors import InputError


def test_opaque_kernels_take_and_give_arrays_of_their_device(open_backends):
    pytest.importorskip("torch")
    (backend,), x = open_backends(1), np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)
    call = {"operator": "aten.sinh.default", "arguments": '[[{"tensor": 0}], {}]', "result": 0}
    with backend.activate():
        operand = backend.from_host(x)
        (value,) = backend.kernels["opaque"](operand, shape=x.shape, dtype=x.dtype, **call)
        (gradient,) = backend.kernels["opaque_backward"](operand, operand, wanted=(0,), **call)
    np.testing.assert_allclose(backend.to_host(value), np.sinh(x), 1e-5)
    np.testing.assert_allclose(backend.to_host(gradient), x * np.cosh(x), 1e-5)


def test_without_pytorch_an_opaque_op_says_what_to_install(monkeypatch):
    monkeypatch.setattr(opaque, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="aten.sinh.default through PyTorch. Install it"):
        opaque.KERNELS["opaque"](np.ones(3), operator="aten.sinh.default")
