"""A plan: everything that was chosen for a graph on a cluster, and what is predicted of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from mesh import Cluster, DeviceManager, ProcessMesh
from strategy.graph import Graph
from strategy.layout import Layout
from strategy.recompute import Block, Recompute
from strategy.routes import Route
from strategy.rule import Choice
from strategy.schedule import Schedule, Task
from strategy.storage import Storage, StoredLayouts, stored_layouts


@dataclass(frozen=True)
class Chunk:
    """Consecutive blocks that a stage runs together. The mappings give a tensor's choice of `Rule.identity`."""

    blocks: tuple[Block, ...]
    hubs: Mapping[int, Choice] = field(default_factory=dict)  # where a tensor rests between several readers
    sends: Mapping[int, Choice] = field(default_factory=dict)  # as it leaves for later chunks
    receives: Mapping[int, Choice] = field(default_factory=dict)  # as it arrives from an earlier one

    @property
    def nodes(self) -> range:
        return range(self.blocks[0].start, self.blocks[-1].stop)


@dataclass(frozen=True)
class StagePlan:
    """`routes` is keyed by tensor, source and target. Where it has no entry, the plain route is taken."""

    mesh: ProcessMesh
    weights: Mapping[int, Storage]
    routes: Mapping[tuple[int, Layout, Layout], Route] = field(default_factory=dict)


class Memory(NamedTuple):
    """Bytes on a stage's fullest device, at the moment when it is fullest."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    transient: int


class Prediction(NamedTuple):
    step_seconds: float
    mfu: float  # recomputation doesn't count as work
    memory: tuple[Memory, ...]  # of each stage
    # Where the busiest stage's time goes. The rest of the step is its wait for other stages.
    compute_seconds: float
    exposed_seconds: float  # communication that compute waits for


class Recipe(NamedTuple):
    """A uniform way to split a model, in the terms of the recipe flags."""

    dp: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    zero: int = 0
    micro_batch: int = 1
    virtual_stages: int = 1
    sequence_parallel: bool = False
    recompute: Recompute = Recompute.NONE
    schedule: Schedule = Schedule.ONE_F_ONE_B


class SearchReport(NamedTuple):
    gap: float
    seconds: float
    device: str  # where the search ran
    recipe: Recipe | None  # the best uniform recipe that fits
    recipe_seconds: float | None


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    graph: Graph
    cluster: Cluster
    stages: tuple[StagePlan, ...]
    chunks: tuple[Chunk, ...]
    choices: Mapping[int, Choice]  # for each node that depends on a parameter
    micro_batches: int = 1
    schedule: Schedule = Schedule.ONE_F_ONE_B
    optimizer: str = "adamw"
    prediction: Prediction | None = None
    search: SearchReport | None = None
    notes: tuple[str, ...] = ()

    @cached_property
    def devices(self) -> DeviceManager:
        """The devices in use and their stage map."""
        ranks = [rank for stage in self.stages for rank in stage.mesh.process_ids]
        return DeviceManager(ranks, ranks[0], [stage.mesh.size for stage in self.stages])

    def stage_of_chunk(self, chunk: int) -> int:
        return chunk % len(self.stages)

    def tasks(self, stage: int) -> list[Task]:
        training = bool(self.graph.trainable)
        return self.schedule.tasks(stage, len(self.stages), len(self.chunks), self.micro_batches, training)

    def stored(self, stage: int, weight: int) -> StoredLayouts:
        held = self.stages[stage]
        return stored_layouts(held.weights[weight], self.graph.tensors[weight].factors, tuple(held.mesh.shape))

    @cached_property
    def chunk_of(self) -> list[int]:
        """The chunk of each node."""
        return [index for index, chunk in enumerate(self.chunks) for _ in chunk.nodes]
