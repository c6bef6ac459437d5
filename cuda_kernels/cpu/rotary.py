"""Rotary position embedding, which pairs each head's first half with its second."""

import numpy as np

from cuda_kernels.cpu.blocks import HostArray, blocks, broadcast_part
from cuda_kernels.dtypes import wide


def rotary(x: HostArray, cos: HostArray, sin: HostArray, *, inverse: bool) -> HostArray:
    real = wide(x.dtype, cos.dtype, sin.dtype)
    batch, length, heads, depth = x.shape
    half = depth // 2
    # Tables as wide as a head keep NumPy's inner loops long.
    cos = np.concatenate([cos, cos], axis=-1, dtype=real)[:, :, None]
    sin = np.concatenate([sin, -sin] if inverse else [-sin, sin], axis=-1, dtype=real)[:, :, None]
    y = np.empty(x.shape, x.dtype)
    for block in blocks((batch, length), heads * depth):
        values = np.asarray(x[block], real)
        swapped = np.concatenate([values[..., half:], values[..., :half]], axis=-1)
        swapped *= broadcast_part(sin, block)
        np.add(values * broadcast_part(cos, block), swapped, out=y[block], casting="unsafe")
    return y


KERNELS = {"rotary": rotary}
