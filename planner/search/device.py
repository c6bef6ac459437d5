"""Where the search's min-plus products run."""

from __future__ import annotations

from cuda_kernels import cuda_device_count, open_backend
from cuda_kernels.cpu.minplus import min_plus
from mesh import InputError
from mesh.errors import suggest
from planner.search.columns import Floats, MinPlus
from planner.search.constraints import Constraints

DEVICES = ("auto", "cpu", "cuda")
_LEAST_GPU_MESH_RANK = 3  # with fewer free axes the whole search takes less time than CUDA needs to start
_LEAST_GPU_STEPS = 2**20  # a smaller product is done before its copies would be


def search_device(device: str, constraints: Constraints) -> tuple[str, MinPlus]:
    if device not in DEVICES:
        raise InputError(f"Unknown device {device!r}. {suggest(str(device), DEVICES)}")
    is_large = any(mesh.ndim >= _LEAST_GPU_MESH_RANK for mesh in constraints.meshes)
    if device == "cpu" or (device == "auto" and not (is_large and cuda_device_count())):
        return "cpu", min_plus
    backend = open_backend("cuda")

    def on_gpu(left: Floats, right: Floats) -> Floats:
        if left.size * right.shape[1] < _LEAST_GPU_STEPS:
            return min_plus(left, right)
        with backend.activate():
            return backend.to_host(backend.kernels["min_plus"](backend.from_host(left), backend.from_host(right)))

    return "cuda", on_gpu
