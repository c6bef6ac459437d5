"""How a weight, its gradient and its optimizer state are kept between uses: ZeRO levels 0 to 3."""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import NamedTuple

from strategy.graph import DType, Shape, widened
from strategy.layout import Axes, Layout
from strategy.rule import Choice, Port, effective, resting_port

# How many tensors of a weight's size each optimizer keeps, beside the master weight.
OPTIMIZER_MOMENTS = {"adamw": 2, "momentum": 1, "sgd": 0}


class StoredLayouts(NamedTuple):
    use: Port  # as ops read the weight and hand back its gradient
    weight: Layout
    gradient: Layout  # as it is added up over micro-batches
    state: Layout  # of the master weight and the optimizer's moments

    def is_own_master(self, dtype: DType) -> bool:
        return self.state == self.weight and widened(dtype) == dtype


class Storage(NamedTuple):
    """`use` is a choice of `Rule.identity`. The axes that it leaves unsplit hold replicas, which ZeRO shards.

    From level 1 the optimizer state is sharded over all of them. From level 2 the gradient, and at level 3 the
    weight, is sharded over those that are not `replicated`; keeping the axes that cross nodes is hybrid sharding.
    """

    use: Choice
    zero: int = 0
    replicated: Axes = ()


@lru_cache(maxsize=2**12)
def stored_layouts(storage: Storage, factors: Shape, mesh_shape: Shape) -> StoredLayouts:
    use = resting_port(effective(storage.use, mesh_shape), len(factors))
    replicas = [axis for axis in use.value.replica_axes(len(mesh_shape)) if mesh_shape[axis] > 1]
    if not (storage.zero and factors and replicas):
        return StoredLayouts(use, use.value, use.gradient, use.value)
    inner = tuple(axis for axis in replicas if axis not in storage.replicated)
    outer = tuple(axis for axis in replicas if axis in storage.replicated)
    local = use.value.largest_shard(factors, mesh_shape)
    parts = prod(mesh_shape[axis] for axis in replicas)
    factor = min(range(len(local)), key=lambda one: -(-local[one] // parts) / local[one])
    return StoredLayouts(
        use,
        use.value.split(factor, inner) if storage.zero >= 3 else use.value,
        use.gradient.split(factor, inner) if storage.zero >= 2 else use.gradient,
        use.value.split(factor, inner + outer),
    )
