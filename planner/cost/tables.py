"""The price of a sparse gradient and of a table optimizer. The search passes arrays, and the simulator numbers."""

from __future__ import annotations

import numpy as np

from cuda_kernels.repeats import MERGE_WAYS
from mesh import GPU
from planner.cost.kernels import optimizer_traffic
from planner.cost.links import Numbers
from planner.cost.prices import streaming_seconds
from strategy.graph import DType, widened

ID_BYTES = 8
_SECTOR_BYTES = 32  # the least that a device reads at a scattered address


def list_bytes(tokens: Numbers, width: Numbers, dtype: DType) -> Numbers:
    """Ids and a row for each."""
    return tokens * (ID_BYTES + width * dtype.itemsize)


def summing_seconds(gpu: GPU, tokens: Numbers, width: Numbers, dtype: DType) -> Numbers:
    """Making and sorting the keys, then the two kernels that sum."""
    passes = 1 + np.ceil(np.log(np.maximum(tokens, 1)) / np.log(MERGE_WAYS))
    sorting = passes * streaming_seconds(gpu, tokens * MERGE_WAYS * ID_BYTES)
    read = tokens * np.maximum(width * dtype.itemsize, _SECTOR_BYTES)
    written = list_bytes(tokens, width, widened(dtype))
    return np.asarray(sorting + streaming_seconds(gpu, read) + streaming_seconds(gpu, written))


def update_seconds(
    gpu: GPU, optimizer: str, tokens: Numbers, rows: Numbers, share: Numbers, width: Numbers, dtype: DType
) -> Numbers:
    """On a shard of `rows`, that `share` of the table's. It takes the ids to be spread evenly, without repeats."""
    itemsize = widened(dtype).itemsize
    if optimizer == "sparse-adam":
        elements = rows * width
    else:
        elements = np.minimum(tokens * share, rows) * np.maximum(width, _SECTOR_BYTES / itemsize)
    moved = list_bytes(tokens, width, widened(dtype)) + elements * (optimizer_traffic("adamw", dtype) - 2 * itemsize)
    return streaming_seconds(gpu, moved)
