from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class Arrival(_message.Message):
    __slots__ = ("key", "size", "rank", "value", "timeout")
    KEY_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    key: str
    size: int
    rank: int
    value: bytes
    timeout: float
    def __init__(self, key: _Optional[str] = ..., size: _Optional[int] = ..., rank: _Optional[int] = ..., value: _Optional[bytes] = ..., timeout: _Optional[float] = ...) -> None: ...

class Meeting(_message.Message):
    __slots__ = ("ranks", "values", "position")
    RANKS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    ranks: _containers.RepeatedScalarFieldContainer[int]
    values: _containers.RepeatedScalarFieldContainer[bytes]
    position: int
    def __init__(self, ranks: _Optional[_Iterable[int]] = ..., values: _Optional[_Iterable[bytes]] = ..., position: _Optional[int] = ...) -> None: ...

class Entry(_message.Message):
    __slots__ = ("key", "value", "timeout")
    KEY_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    key: str
    value: bytes
    timeout: float
    def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ..., timeout: _Optional[float] = ...) -> None: ...

class Pulse(_message.Message):
    __slots__ = ("rank", "size", "timeout", "rounds", "waited", "left", "error", "fatal")
    RANK_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    WAITED_FIELD_NUMBER: _ClassVar[int]
    LEFT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    FATAL_FIELD_NUMBER: _ClassVar[int]
    rank: int
    size: int
    timeout: float
    rounds: int
    waited: float
    left: bool
    error: str
    fatal: bool
    def __init__(self, rank: _Optional[int] = ..., size: _Optional[int] = ..., timeout: _Optional[float] = ..., rounds: _Optional[int] = ..., waited: _Optional[float] = ..., left: bool = ..., error: _Optional[str] = ..., fatal: bool = ...) -> None: ...

class Verdict(_message.Message):
    __slots__ = ("failure", "finished", "first_error")
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    FIRST_ERROR_FIELD_NUMBER: _ClassVar[int]
    failure: str
    finished: bool
    first_error: str
    def __init__(self, failure: _Optional[str] = ..., finished: bool = ..., first_error: _Optional[str] = ...) -> None: ...
