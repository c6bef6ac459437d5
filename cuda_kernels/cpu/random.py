"""The counter hash behind dropout. sources/random.cuh computes the same bits.

An element's fate depends on the seed, the step, the op and its global index, so every layout draws the same mask.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Spans: TypeAlias = tuple[tuple[int, int, int], ...]
"""(start, count, stride) for each axis of a box within a global tensor."""

_MASK32 = 2**32 - 1
_MASK64 = 2**64 - 1


def _scramble(x: int) -> int:
    """The finaliser of SplitMix64 (Steele, Lea and Flood, 2014)."""
    x = (x + 0x9E3779B97F4A7C15) & _MASK64
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _MASK64
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _MASK64
    return x ^ (x >> 31)


def random_key(seed: NDArray[np.int64], salt: int) -> int:
    """The 64-bit key of one op's stream in one step. `seed` holds (seed, step)."""
    return _scramble(_scramble(_scramble(int(seed[0])) ^ int(seed[1])) ^ salt)


def random_bits(key: int, indices: NDArray[np.int64]) -> NDArray[np.uint32]:
    """A uniform 32-bit number for each global index."""
    x = indices.astype(np.uint32)
    x ^= np.uint32(key & _MASK32)
    x *= np.uint32(0x9E3779B1)
    x ^= x >> 16
    x += np.uint32(key >> 32)
    if indices.max(initial=0) > _MASK32:
        x += (indices >> 32).astype(np.uint32) * np.uint32(0x27D4EB2F)
    x *= np.uint32(0x85EBCA6B)
    x ^= x >> 15
    x *= np.uint32(0xC2B2AE35)
    return x


def drop_threshold(rate: float) -> int:
    """Elements whose random bits are below this are dropped."""
    return int(rate * 2**32)


def is_kept(key: int, indices: NDArray[np.int64], threshold: int) -> NDArray[np.bool_]:
    return random_bits(key, indices) >= np.uint32(threshold)


def global_indices(spans: Spans) -> NDArray[np.int64]:
    """The global index of each element of the box, flat and in row-major order."""
    indices = np.zeros(1, np.int64)
    for start, count, stride in spans:
        indices = np.add.outer(indices, np.arange(start, start + count, dtype=np.int64) * stride).reshape(-1)
    return indices
