"""The memory in which `sum_repeats` works, so that a caller can report its size and provide it."""

from typing import NamedTuple

from cuda_kernels.dtypes import INT64, DType
from cuda_kernels.launch import Extent

MERGE_WAYS = 16  # sorted runs that one pass of the sort joins
CHUNK = 32  # a frequent id's gradients are first summed this many at a time, in parallel


class ArraySpec(NamedTuple):
    shape: Extent
    dtype: DType


def repeats_workspace(tokens: int, width: int, dtype: DType) -> tuple[ArraySpec, ...]:
    """The sums, two lists of sort keys, and the sums of chunks."""
    keys = ArraySpec((tokens,), INT64)
    return ArraySpec((tokens, width), dtype), keys, keys, ArraySpec((tokens // CHUNK, width), dtype)
