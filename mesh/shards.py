"""Which indices of a dimension each rank holds."""

from collections.abc import Sequence


def piece(size: int, parts: int, index: int) -> tuple[int, int]:
    """Start and stop of one of `parts` pieces of length ceil(size / parts); the last ones are shorter or empty."""
    if size < 0 or not 0 <= index < parts:
        raise ValueError(f"there is no piece {index} of {parts} in a dimension of size {size}")
    length = -(-size // parts)
    return min(index * length, size), min((index + 1) * length, size)


def nested_piece(size: int, splits: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """Start and stop after cutting by each (parts, index) in turn: 10 over 2×2 gives lengths 3, 2, 3, 2."""
    start, stop = 0, size
    for parts, index in splits:
        first, last = piece(stop - start, parts, index)
        start, stop = start + first, start + last
    return start, stop
