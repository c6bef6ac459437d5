"""Dropout whose mask depends on global indices, not on the layout."""

import numpy as np

from cuda_kernels.cpu.blocks import HostArray, blocks
from cuda_kernels.cpu.random import Spans, drop_threshold, global_indices, is_kept, random_key
from cuda_kernels.dtypes import wide


def dropout(x: HostArray, seed: HostArray, *, rate: float, salt: int, spans: Spans) -> HostArray:
    key, threshold = random_key(seed, salt), drop_threshold(rate)
    spans = spans or ((0, 1, 1),)
    box = x.reshape([count for _, count, _ in spans])
    y = np.empty(box.shape, x.dtype)
    for block in blocks(box.shape):
        values = np.asarray(box[block], wide(x.dtype)) * (1 / (1 - rate))
        shifts = [cut.start for cut in block] + [0] * (len(spans) - len(block))
        part = zip(spans, shifts, values.shape, strict=True)
        indices = global_indices(tuple((start + shift, count, stride) for (start, _, stride), shift, count in part))
        np.multiply(values, is_kept(key, indices, threshold).reshape(values.shape), out=y[block], casting="unsafe")
    return y.reshape(x.shape)


KERNELS = {"dropout": dropout}
