"""The largest elements along the last axis, and their gradient."""

import numpy as np

from cuda_kernels.cpu.blocks import HostArray
from cuda_kernels.dtypes import INT64, wide


def top_k(x: HostArray, *, k: int) -> tuple[HostArray, HostArray]:
    """The values and their indices, largest first. NaN is largest, and equal elements keep their order."""
    backwards = np.asarray(x[..., ::-1], wide(x.dtype))  # so that the stable sort, read from its end, has ties in order
    indices = x.shape[-1] - 1 - np.argsort(backwards, kind="stable")[..., : -k - 1 : -1]
    return np.take_along_axis(x, indices, -1), indices.astype(INT64, order="C")


def top_k_backward(grad: HostArray, indices: HostArray, *, size: int) -> HostArray:
    result = np.zeros((*grad.shape[:-1], size), grad.dtype)
    np.put_along_axis(result, indices, grad, -1)
    return result


KERNELS = {"top_k": top_k, "top_k_backward": top_k_backward}
