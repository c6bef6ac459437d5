"""Many meshes and micro-batch counts side by side. Every table of the search has one column for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mesh import GPU
from planner.cost.links import Link, Numbers, stack_links
from planner.cost.prices import bucketed_seconds, collective_seconds, streaming_seconds
from planner.cost.site import Site
from strategy.graph import Shape

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.int64]
MinPlus = Callable[[Floats, Floats], Floats]


class Column(NamedTuple):
    site: Site
    micro_batches: int
    stages: int


class Columns:
    """Sets of mesh axes are bit masks here."""

    def __init__(self, columns: Sequence[Column], memory_slack: float = 1.0) -> None:
        self.all = columns
        sites = {site: index for index, site in enumerate(dict.fromkeys(column.site for column in columns))}
        which = [sites[column.site] for column in columns]
        self.shapes = np.array([site.shape for site in sites], dtype=float)[which].T  # [axis, column]
        self.devices = self.shapes.prod(axis=0)
        self.usable_bytes = np.array([site.usable_bytes for site in sites], dtype=float)[which] * memory_slack
        self.micro_batches = np.array([column.micro_batches for column in columns], dtype=float)
        self.stages = np.array([column.stages for column in columns], dtype=float)
        # Work done once a step is spread over the micro-batches, and over the slots of a typical pipeline bubble.
        self.step_share = 1 / (self.micro_batches + (self.stages - 1) / 2)
        self._gpus = {gpu: np.array([site.gpu == gpu for site in sites])[which] for gpu in {site.gpu for site in sites}}

        axes = range(len(self.shapes))
        subsets = [tuple(axis for axis in axes if mask >> axis & 1) for mask in range(2 ** len(axes))]
        links = stack_links(site.link(subset) for subset in subsets for site in sites)
        self._links = Link(*(np.reshape(field, (len(subsets), -1))[:, which] for field in links))
        self.ranks = np.asarray(self._links.ranks)  # [mask, column]

    def __len__(self) -> int:
        return len(self.all)

    def priced(self, price: Callable[[GPU], Numbers]) -> Floats:
        """Each column's entries of `price`, on that column's GPU."""
        (first, _), *others = self._gpus.items()
        seconds = np.asarray(price(first))
        for gpu, where in others:
            seconds = np.where(where, price(gpu), seconds)
        return seconds

    def streaming(self, moved_bytes: Numbers) -> Floats:
        return self.priced(lambda gpu: streaming_seconds(gpu, moved_bytes))

    def collective(self, kind: str, size: Numbers, masks: Ints) -> Floats:
        """[len(masks), column]"""
        return collective_seconds(kind, size, Link(*(np.asarray(field)[masks] for field in self._links)))

    def bucketed(self, kind: str, size: Numbers, masks: Ints, bucket_bytes: float) -> Floats:
        return bucketed_seconds(kind, size, Link(*(np.asarray(field)[masks] for field in self._links)), bucket_bytes)

    def shards(self, factors: Shape, batch: int | None, masks: Ints) -> Floats:
        """[factor, row, column]: the largest local sizes, where masks[factor, row] are the axes that split each."""
        parts = self.ranks[masks]
        if batch is not None:
            parts[batch] *= self.micro_batches
        return np.asarray(np.ceil(np.reshape(factors, (-1, 1, 1)) / parts))


def masks_where(held: NDArray[np.bool_]) -> Ints:
    """The bit masks of booleans whose last dimension runs over the mesh axes."""
    return np.asarray(held @ (1 << np.arange(held.shape[-1])), dtype=np.int64)


def split_masks(states: Ints, factors: int) -> Ints:
    """[factor, row] from states[row, axis]."""
    return masks_where(states == np.arange(factors).reshape(-1, 1, 1))
