"""Running sums along the last axis."""

import numpy as np

from cuda_kernels.cpu.blocks import HostArray
from cuda_kernels.dtypes import accumulator


def cumsum(x: HostArray, *, reverse: bool) -> HostArray:
    """With `reverse` they run from the end, which is the gradient."""
    order = np.s_[..., :: -1 if reverse else 1]
    return np.cumsum(x[order], -1, accumulator(x.dtype, x.dtype))[order].astype(x.dtype, order="C")


KERNELS = {"cumsum": cumsum}
