"""Where work runs: devices, clusters, meshes of ranks and the arithmetic of shards."""

from mesh.cluster import Cluster
from mesh.devices import Device, DeviceManager, Stage
from mesh.errors import DoesNotFitError, InputError
from mesh.groups import GroupClient, GroupError, GroupManager
from mesh.hardware import GPU, GPU_PRESETS, NodeGroup
from mesh.process_mesh import ProcessMesh

__all__ = [
    "GPU",
    "GPU_PRESETS",
    "Cluster",
    "Device",
    "DeviceManager",
    "DoesNotFitError",
    "GroupClient",
    "GroupError",
    "GroupManager",
    "InputError",
    "NodeGroup",
    "ProcessMesh",
    "Stage",
]
