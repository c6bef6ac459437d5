"""The sums from which batch norm and group norm get their statistics and gradients."""

import numpy as np

from cuda_kernels.cpu.blocks import HostArray


def channel_sums(a: HostArray, b: HostArray) -> tuple[HostArray, HostArray]:
    """a[r, c, n], b[r, c, n] -> the sums [c] of a and of a * b, multiplied and added in float64."""
    return a.sum((0, 2), np.float64), np.einsum("rcn,rcn->c", a, b, dtype=np.float64)


KERNELS = {"channel_sums": channel_sums}
