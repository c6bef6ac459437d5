from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ProcessMesh(_message.Message):
    __slots__ = ("shape", "process_ids", "dim_names")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    PROCESS_IDS_FIELD_NUMBER: _ClassVar[int]
    DIM_NAMES_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    process_ids: _containers.RepeatedScalarFieldContainer[int]
    dim_names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., process_ids: _Optional[_Iterable[int]] = ..., dim_names: _Optional[_Iterable[str]] = ...) -> None: ...

class GPU(_message.Message):
    __slots__ = ("name", "memory_bytes", "peaks", "memory_bandwidth", "link_bandwidth", "generation", "multiprocessors", "calibration")
    class Peak(_message.Message):
        __slots__ = ("dtype", "flops")
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        FLOPS_FIELD_NUMBER: _ClassVar[int]
        dtype: str
        flops: float
        def __init__(self, dtype: _Optional[str] = ..., flops: _Optional[float] = ...) -> None: ...
    class Constant(_message.Message):
        __slots__ = ("name", "value")
        NAME_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        name: str
        value: float
        def __init__(self, name: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    PEAKS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BANDWIDTH_FIELD_NUMBER: _ClassVar[int]
    LINK_BANDWIDTH_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    MULTIPROCESSORS_FIELD_NUMBER: _ClassVar[int]
    CALIBRATION_FIELD_NUMBER: _ClassVar[int]
    name: str
    memory_bytes: int
    peaks: _containers.RepeatedCompositeFieldContainer[GPU.Peak]
    memory_bandwidth: float
    link_bandwidth: float
    generation: str
    multiprocessors: int
    calibration: _containers.RepeatedCompositeFieldContainer[GPU.Constant]
    def __init__(self, name: _Optional[str] = ..., memory_bytes: _Optional[int] = ..., peaks: _Optional[_Iterable[_Union[GPU.Peak, _Mapping]]] = ..., memory_bandwidth: _Optional[float] = ..., link_bandwidth: _Optional[float] = ..., generation: _Optional[str] = ..., multiprocessors: _Optional[int] = ..., calibration: _Optional[_Iterable[_Union[GPU.Constant, _Mapping]]] = ...) -> None: ...

class NodeGroup(_message.Message):
    __slots__ = ("gpu", "nodes", "devices_per_node", "internode_bandwidth")
    GPU_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    DEVICES_PER_NODE_FIELD_NUMBER: _ClassVar[int]
    INTERNODE_BANDWIDTH_FIELD_NUMBER: _ClassVar[int]
    gpu: GPU
    nodes: int
    devices_per_node: int
    internode_bandwidth: float
    def __init__(self, gpu: _Optional[_Union[GPU, _Mapping]] = ..., nodes: _Optional[int] = ..., devices_per_node: _Optional[int] = ..., internode_bandwidth: _Optional[float] = ...) -> None: ...

class Cluster(_message.Message):
    __slots__ = ("groups", "headroom")
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    HEADROOM_FIELD_NUMBER: _ClassVar[int]
    groups: _containers.RepeatedCompositeFieldContainer[NodeGroup]
    headroom: float
    def __init__(self, groups: _Optional[_Iterable[_Union[NodeGroup, _Mapping]]] = ..., headroom: _Optional[float] = ...) -> None: ...
