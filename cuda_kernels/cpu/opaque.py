"""Operators without a rule, which PyTorch runs."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from cuda_kernels.cpu.blocks import HostArray
from mesh.errors import InputError


def run(kernel: str, arrays: Sequence[HostArray], **settings: Any) -> tuple[HostArray, ...]:
    if find_spec("torch") is None:
        raise InputError(f"This plan runs {settings['operator']} through PyTorch. Install it: pip install torch.")
    from cuda_kernels import aten

    results = getattr(aten, kernel)(*map(aten.from_numpy, arrays), **settings)
    return tuple(aten.to_numpy(one.contiguous()) for one in (results if isinstance(results, tuple) else [results]))


KERNELS = {
    "opaque": lambda *arrays, **settings: run("opaque", arrays, **settings),
    "opaque_backward": lambda *arrays, **settings: run("opaque_backward", arrays, **settings),
}
