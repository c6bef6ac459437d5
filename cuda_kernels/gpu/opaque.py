"""Operators without a rule. They go through the host, so that they need no CUDA build of PyTorch."""

from functools import partial
from typing import Any

from cuda_kernels import launch
from cuda_kernels.cpu.opaque import run
from cuda_kernels.launch import Array


def _through_host(kernel: str, *arrays: Array, **settings: Any) -> tuple[Array, ...]:
    runtime = launch.runtime()
    return tuple(map(runtime.from_host, run(kernel, [runtime.to_host(array) for array in arrays], **settings)))


KERNELS = {name: partial(_through_host, name) for name in ("opaque", "opaque_backward")}
