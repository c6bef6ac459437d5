"""The machines that a plan is made for."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from mesh.checks import MAX_DEVICES, memory_size, real_number
from mesh.errors import InputError
from mesh.files import replace_file
from mesh.hardware import GPU, NodeGroup, gbps_to_bytes
from mesh.wire import as_message

if TYPE_CHECKING:
    from mesh import mesh_pb2

DEFAULT_HEADROOM = 0.06
_USUAL_NODE = 8
_TERM = re.compile(r"(?:(\d{1,9})\s*[x×*]\s*)?(?:(\d{1,9})\s*[x×*]\s*)?([a-z][\w-]*)")


@dataclass(frozen=True, init=False)
class Cluster:
    """Groups of nodes. Ranks are numbered node by node and group by group.

    `headroom` is the fraction of each device's memory kept for the CUDA context, NCCL's buffers and fragmentation.
    """

    groups: tuple[NodeGroup, ...]
    headroom: float

    def __init__(self, groups: Iterable[NodeGroup] | str, headroom: float | None = None) -> None:
        default = DEFAULT_HEADROOM
        if isinstance(groups, str):
            parsed = Cluster.parse(groups)
            groups, default = parsed.groups, parsed.headroom
        object.__setattr__(self, "groups", tuple(groups))
        object.__setattr__(self, "headroom", real_number(default if headroom is None else headroom, "Headroom", 0, 0.9))
        if not self.groups or not all(isinstance(group, NodeGroup) for group in self.groups):
            raise InputError("A cluster needs one or more NodeGroups, or a spec such as '4x8xh100'.")
        if self.device_count > MAX_DEVICES:
            raise InputError(f"A cluster has at most {MAX_DEVICES:,} devices, not {self.device_count:,}.")

    @classmethod
    def parse(
        cls,
        spec: str | os.PathLike[str] | Cluster,
        *,
        internode_gbps: float | None = None,
        memory: float | str | None = None,
    ) -> Cluster:
        """A cluster from `8xh100`, `4x8xa100-80gb`, a sum of those, a TOML file or `local`.

        `internode_gbps` sets every node's network, and `memory` every device's capacity.
        """
        cluster = spec if isinstance(spec, Cluster) else cls._read(spec)
        groups = cluster.groups
        if internode_gbps is not None:
            groups = tuple(replace(group, internode_bandwidth=gbps_to_bytes(internode_gbps)) for group in groups)
        if memory is not None:
            groups = tuple(replace(group, gpu=replace(group.gpu, memory_bytes=memory_size(memory))) for group in groups)
        return cluster if groups == cluster.groups else cls(groups, cluster.headroom)

    @classmethod
    def local(cls) -> Cluster:
        """The GPUs that this process can see, or one CPU device where there are none."""
        from mesh.local import local_groups

        return cls(local_groups())

    @cached_property
    def device_count(self) -> int:
        return sum(group.device_count for group in self.groups)

    @cached_property
    def node_count(self) -> int:
        return sum(group.nodes for group in self.groups)

    @cached_property
    def node_ids(self) -> NDArray[np.int64]:
        """The node of each rank."""
        sizes = np.repeat([group.devices_per_node for group in self.groups], [group.nodes for group in self.groups])
        return _runs(sizes)

    @cached_property
    def group_ids(self) -> NDArray[np.int64]:
        """For each rank, the index of its group in `groups`."""
        return _runs(np.array([group.device_count for group in self.groups]))

    def gpu_of(self, rank: int) -> GPU:
        if not 0 <= rank < self.device_count:
            raise InputError(f"The cluster {self} has ranks 0 to {self.device_count - 1}, not {rank}.")
        return self.groups[int(self.group_ids[rank])].gpu

    def usable_bytes(self, gpu: GPU) -> int:
        """What a plan may allocate on a device."""
        return int(gpu.memory_bytes * (1 - self.headroom))

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str]) -> Cluster:
        from mesh.cluster_file import read_cluster

        return read_cluster(Path(path), cls)

    def to_toml(self, path: str | os.PathLike[str] | None = None) -> str:
        """The text of a cluster file, which is also written to `path` if one is given."""
        from mesh.cluster_file import cluster_text

        text = cluster_text(self.groups, self.headroom)
        if path is not None:
            replace_file(path, text.encode(), "cluster file")
        return text

    def to_proto(self) -> mesh_pb2.Cluster:
        from mesh import mesh_pb2

        message = mesh_pb2.Cluster(headroom=self.headroom)
        for group in self.groups:
            gpu = mesh_pb2.GPU(
                name=group.gpu.name,
                memory_bytes=group.gpu.memory_bytes,
                peaks=[mesh_pb2.GPU.Peak(dtype=dtype, flops=flops) for dtype, flops in group.gpu.flops.items()],
                memory_bandwidth=group.gpu.memory_bandwidth,
                link_bandwidth=group.gpu.link_bandwidth,
                generation=group.gpu.generation,
                multiprocessors=group.gpu.multiprocessors,
                calibration=[{"name": name, "value": value} for name, value in group.gpu.calibration.items()],
            )
            message.groups.add(
                gpu=gpu,
                nodes=group.nodes,
                devices_per_node=group.devices_per_node,
                internode_bandwidth=group.internode_bandwidth,
            )
        return message

    @classmethod
    def from_proto(cls, source: mesh_pb2.Cluster | bytes) -> Cluster:
        from mesh import mesh_pb2

        message = as_message(source, mesh_pb2.Cluster)
        groups = []
        for group in message.groups:
            gpu = GPU(
                name=group.gpu.name,
                memory_bytes=group.gpu.memory_bytes,
                flops={peak.dtype: peak.flops for peak in group.gpu.peaks},
                memory_bandwidth=group.gpu.memory_bandwidth,
                link_bandwidth=group.gpu.link_bandwidth,
                generation=group.gpu.generation,
                multiprocessors=group.gpu.multiprocessors,
                calibration={constant.name: constant.value for constant in group.gpu.calibration},
            )
            groups.append(NodeGroup(gpu, group.nodes, group.devices_per_node, group.internode_bandwidth))
        return cls(groups, message.headroom)

    def __str__(self) -> str:
        return "+".join(
            f"{group.devices_per_node}x{group.gpu.name}"
            if group.nodes == 1 and group.devices_per_node <= _USUAL_NODE
            else f"{group.nodes}x{group.devices_per_node}x{group.gpu.name}"
            for group in self.groups
        )

    @classmethod
    def _read(cls, spec: str | os.PathLike[str]) -> Cluster:
        if isinstance(spec, os.PathLike):
            return cls.from_toml(spec)
        text = str(spec).strip()
        if text.lower() == "local":
            return cls.local()
        if text.lower().endswith(".toml") or os.sep in text:
            return cls.from_toml(text)
        return cls([group for term in text.lower().split("+") for group in _groups_of(term.strip(), text)])


def _groups_of(term: str, spec: str) -> list[NodeGroup]:
    """`4x8xh100` as it says. A plain count, as in `20xh100`, fills nodes of eight and puts the rest in one more."""
    match = _TERM.fullmatch(term)
    if match is None:
        raise InputError(
            f"Cannot read the cluster {spec!r}. Write it like 8xh100, 4x8xa100-80gb (nodes x devices) "
            "or 2x8xh100+2x8xa100-80gb, or give a .toml file or 'local'."
        )
    first, second, name = match.groups()
    gpu, count = GPU.preset(name), int(first or 1)
    if second:
        return [NodeGroup(gpu, count, int(second))]
    if count == 0:
        raise InputError(f"The cluster {spec!r} asks for no {gpu.name} devices. Give at least one.")
    full_nodes, rest = divmod(count, _USUAL_NODE)
    return [NodeGroup(gpu, nodes, size) for nodes, size in ((full_nodes, _USUAL_NODE), (1, rest)) if nodes and size]


def _runs(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """A read-only array that holds each index as many times as its length says."""
    ids = np.repeat(np.arange(len(lengths), dtype=np.int64), lengths)
    ids.flags.writeable = False
    return ids
