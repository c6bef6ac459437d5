"""Describes a walk over strided arrays in as few axes as possible, for `Walk` in sources/walk.cuh."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from cuda_kernels import launch
from cuda_kernels.dtypes import DType
from cuda_kernels.launch import Array, Extent

THREADS = 256
BYTES_IN_FLIGHT = 32  # for each thread: enough to cover the memory's latency
MAX_UNROLL = 8
MAX_LANES = 8


def vector_lanes(*dtypes: DType) -> int:
    """How many elements a thread moves at once, so that a warp's accesses to the widest type leave no gaps."""
    return min(MAX_LANES, launch.VECTOR_BYTES // max(dtype.itemsize for dtype in dtypes))


def row_lanes(width: int, *dtypes: DType) -> int:
    """The same for the rows of a dense matrix."""
    lanes = vector_lanes(*dtypes)
    return 1 if width % lanes else lanes


def unroll_for(bytes_read: int) -> int:
    """How many positions a thread takes, when it reads this much for each."""
    return max(1, min(MAX_UNROLL, BYTES_IN_FLIGHT // max(bytes_read, 1)))


@dataclass(frozen=True)
class Walk:
    sizes: Extent
    strides: tuple[Extent, ...]  # of each array, in elements

    @staticmethod
    def over(shape: Extent, strides: Sequence[Extent]) -> "Walk":
        """Drops the axes of size 1, and merges neighbours that every array steps through evenly."""
        sizes: list[int] = []
        steps: list[Extent] = []
        for size, step in zip(shape, zip(*strides, strict=True), strict=True):
            if size == 1:
                continue
            if steps and steps[-1] == tuple(stride * size for stride in step):
                size *= sizes.pop()
                steps.pop()
            sizes.append(size)
            steps.append(step)
        return Walk(tuple(sizes or [1]), tuple(zip(*(steps or [(1,) * len(strides)]), strict=True)))

    def in_vectors(self, lanes: int) -> "Walk":
        """The same walk, `lanes` elements at a time."""
        sizes = (*self.sizes[:-1], self.sizes[-1] // lanes)
        return Walk(sizes, tuple((*strides[:-1], strides[-1] * lanes) for strides in self.strides))

    def blocks(self, unroll: int) -> int:
        return launch.ceil_div(prod(self.sizes), THREADS * unroll)

    def argument(self) -> Array:
        strides = (stride for of_array in self.strides for stride in of_array)
        return launch.by_value([prod(self.sizes), *self.sizes, *strides], np.int64)
