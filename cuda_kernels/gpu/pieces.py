"""Tables that let one launch work on many arrays, or many pieces of one. The device's side is `pieces.cuh`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cuda_kernels import launch
from cuda_kernels.launch import Array

THREADS = 256
# In 64-bit words. Small parameters launch sooner, and each size is compiled apart. CUDA allows 4,095 words in all.
_CAPACITIES = (128, 4000)


class Table(NamedTuple):
    blocks: int
    capacity: int
    argument: Array


def capacity_for(words: int) -> int:
    for capacity in _CAPACITIES:
        if words <= capacity:
            return capacity
    raise ValueError(f"One launch takes at most {_CAPACITIES[-1]} words, not {words}.")


def tables(blocks: Sequence[int], fields: Sequence[Sequence[int]]) -> list[Table]:
    """The launches for pieces that take `blocks[i]` blocks and have `fields[i]`: one, short of hundreds of pieces."""
    if not blocks:
        return []
    width = 1 + len(fields[0])
    most = _CAPACITIES[-1] // width
    launches = []
    for first in range(0, len(blocks), most):
        ends = np.cumsum(blocks[first : first + most])
        capacity = capacity_for(len(ends) * width)
        words = np.zeros(2 + capacity, np.int64)
        words[:2] = len(ends), width
        rows = words[2 : 2 + len(ends) * width].reshape(-1, width)
        rows[1:, 0] = ends[:-1]
        rows[:, 1:] = fields[first : first + most]
        launches.append(Table(int(ends[-1]), capacity, launch.by_value(words)))
    return launches
