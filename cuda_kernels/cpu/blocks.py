"""Cuts NumPy work into blocks whose temporaries stay in the processor's cache."""

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import Any, TypeAlias

from numpy.typing import NDArray

HostArray: TypeAlias = NDArray[Any]
Block: TypeAlias = tuple[slice, ...]

BLOCK_ELEMENTS = 32768


def blocks(shape: tuple[int, ...], item: int = 1) -> Iterator[Block]:
    """Slices of the leading axes that tile `shape`, where each position stands for `item` elements."""
    if 0 in shape:
        return
    whole, elements = len(shape), max(item, 1)
    while whole and elements * shape[whole - 1] <= BLOCK_ELEMENTS:
        whole -= 1
        elements *= shape[whole]
    if not whole:
        yield ()
        return
    steps = [1] * (whole - 1) + [max(1, BLOCK_ELEMENTS // elements)]
    cuts = [[slice(at, at + step) for at in range(0, size, step)] for size, step in zip(shape, steps, strict=False)]
    yield from product(*cuts)


def broadcast_part(x: HostArray, block: Block) -> HostArray:
    """The part of `x` that broadcasts to the block."""
    if not block or not x.ndim:
        return x
    return x[tuple(cut if size != 1 else slice(None) for cut, size in zip(block, x.shape, strict=False))]


def as_rows(x: HostArray) -> HostArray:
    """`x` as a matrix whose rows are its last axis."""
    return x.reshape(prod(x.shape[:-1]), x.shape[-1])


def row_blocks(matrix: HostArray) -> Iterator[Block]:
    return blocks(matrix.shape[:1], matrix.shape[1])
