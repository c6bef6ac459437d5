"""How a tensor lies on a mesh."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mesh.shards import nested_piece
from strategy.graph import Shape

Axes = tuple[int, ...]
Box = tuple[tuple[int, int], ...]


class Layout(NamedTuple):
    """For each factor, the mesh axes that split it, outermost first, and the axes over which it is a partial sum.

    The tensor is replicated over every other axis.
    """

    splits: tuple[Axes, ...]
    partial: Axes = ()

    @staticmethod
    def replicated(factors: int) -> Layout:
        return Layout(((),) * factors)

    def replica_axes(self, mesh_rank: int) -> Axes:
        used = sum(self.splits, self.partial)
        return tuple(axis for axis in range(mesh_rank) if axis not in used)

    def completed(self) -> Layout:
        """The same splits, with the partial sums added up."""
        return Layout(self.splits)

    def split(self, factor: int, axes: Axes) -> Layout:
        """Each piece of one factor cut further by `axes`, which are then no longer partial."""
        splits = (*self.splits[:factor], self.splits[factor] + axes, *self.splits[factor + 1 :])
        return Layout(splits, tuple(axis for axis in self.partial if axis not in axes))

    def box(self, factors: Shape, mesh_shape: Shape, coordinate: Sequence[int]) -> Box:
        """The range of each factor that the device at `coordinate` holds."""
        return tuple(
            nested_piece(size, [(mesh_shape[axis], coordinate[axis]) for axis in axes]) if axes else (0, size)
            for size, axes in zip(factors, self.splits, strict=True)
        )

    def largest_shard(self, factors: Shape, mesh_shape: Shape) -> Shape:
        """The factors of the first device's shard, which no other exceeds."""
        return extent(self.box(factors, mesh_shape, (0,) * len(mesh_shape)))


def extent(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def overlap(first: Box, second: Box) -> Box:
    """The part of `second` that lies in `first`, measured from the corner of `first`."""
    return tuple(
        (min(max(start, low), high) - low, min(max(stop, low), high) - low)
        for (low, high), (start, stop) in zip(first, second, strict=True)
    )
