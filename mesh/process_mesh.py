"""Ranks arranged on named axes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mesh.checks import refuse_repeats, whole_numbers
from mesh.errors import InputError, suggest
from mesh.wire import as_message

if TYPE_CHECKING:
    from mesh import mesh_pb2

MAX_DIMS = 32


@dataclass(frozen=True, init=False, repr=False)
class ProcessMesh:
    """A shape, row-major process ids and a name for each dimension. Names play no part in equality.

    `ProcessMesh([2, 2], [0, 1, 2, 3], ["x", "y"])` and `ProcessMesh([[0, 1], [2, 3]], ["x", "y"])` are the same mesh.
    """

    shape: tuple[int, ...]
    process_ids: tuple[int, ...]
    dim_names: tuple[str, ...] = field(compare=False)

    def __init__(
        self,
        shape: ArrayLike = (),
        process_ids: Iterable[int] | Sequence[str] | None = None,
        dim_names: Sequence[str] | None = None,
    ) -> None:
        ids: Any = process_ids
        if dim_names is None and isinstance(ids, list | tuple) and ids and isinstance(ids[0], str):
            ids, dim_names = None, ids
        if ids is None:
            shape, ids = _unnest(shape)
        sizes = whole_numbers(shape, "a mesh dimension", 0)
        ranks = whole_numbers(ids, "a process id", 0)
        if len(sizes) > MAX_DIMS:
            raise InputError(f"A mesh has at most {MAX_DIMS} dimensions, not {len(sizes)}.")
        if (count := math.prod(sizes) if sizes else 0) != len(ranks):
            raise InputError(f"A mesh of shape {list(sizes)} needs {count} process ids, but {len(ranks)} are given.")
        refuse_repeats(ranks, "Process id")
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "process_ids", ranks)
        object.__setattr__(self, "dim_names", _checked_names(dim_names, len(sizes)))

    @property
    def size(self) -> int:
        return len(self.process_ids)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def empty(self) -> bool:
        return not self.process_ids

    @cached_property
    def array(self) -> NDArray[np.int64]:
        """The process ids as a read-only array of the mesh's shape."""
        ids = np.array(self.process_ids, dtype=np.int64).reshape(self.shape or 0)
        ids.flags.writeable = False
        return ids

    def axis(self, dim: int | str) -> int:
        """The position, from 0, of a dimension given by its name or by an index that may be negative."""
        if isinstance(dim, str):
            if dim not in self.dim_names:
                raise InputError(f"The mesh has no dimension {dim!r}. {suggest(dim, self.dim_names)}")
            return self.dim_names.index(dim)
        if not -self.ndim <= dim < self.ndim:
            raise InputError(f"A mesh of shape {list(self.shape)} has no dimension {dim}.")
        return dim % self.ndim

    def dim_size(self, dim: int | str) -> int:
        return self.shape[self.axis(dim)]

    def coordinate(self, rank: int) -> tuple[int, ...]:
        if rank not in self:
            raise InputError(f"Rank {rank} is not in this mesh of shape {list(self.shape)}.")
        position = self._positions[rank]
        coordinate = []
        for size in reversed(self.shape):
            position, index = divmod(position, size)
            coordinate.append(index)
        return tuple(reversed(coordinate))

    def group(self, rank: int, axes: tuple[int, ...]) -> tuple[int, ...]:
        """The ranks that differ from `rank` only on `axes`, row-major in the order that the axes are given."""
        array, fixed = self._with_axes_last(axes)
        coordinate = self.coordinate(rank)
        return tuple(array[tuple(coordinate[axis] for axis in fixed)].ravel().tolist())

    def groups(self, axes: tuple[int, ...]) -> NDArray[np.int64]:
        """Every `group` along `axes`, one to a row."""
        array, fixed = self._with_axes_last(axes)
        return array.reshape(math.prod(array.shape[: len(fixed)]), math.prod(array.shape[len(fixed) :]))

    def to_proto(self) -> mesh_pb2.ProcessMesh:
        from mesh import mesh_pb2

        return mesh_pb2.ProcessMesh(shape=self.shape, process_ids=self.process_ids, dim_names=self.dim_names)

    @classmethod
    def from_proto(cls, source: mesh_pb2.ProcessMesh | bytes) -> ProcessMesh:
        from mesh import mesh_pb2

        message = as_message(source, mesh_pb2.ProcessMesh)
        return cls(tuple(message.shape), tuple(message.process_ids), tuple(message.dim_names) or None)

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> ProcessMesh:
        """The sub-mesh that NumPy's indexing selects. A single rank is a mesh of shape [1]."""
        parts = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(part, int | np.integer | slice) and not isinstance(part, bool) for part in parts):
            raise InputError(f"Index a mesh with integers and slices, not {index!r}.")
        ids = self.array[parts]
        names = [name for axis, name in enumerate(self.dim_names) if axis >= len(parts) or type(parts[axis]) is slice]
        return ProcessMesh(ids.shape or (1,), ids.ravel(), names or None)

    def __contains__(self, rank: object) -> bool:
        return rank in self._positions

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type[ProcessMesh], tuple[object, ...]]:
        return ProcessMesh, (self.shape, self.process_ids, self.dim_names)

    def __str__(self) -> str:
        shape, ids, names = (",".join(map(str, items)) for items in (self.shape, self.process_ids, self.dim_names))
        return f"{{shape: [{shape}], process_ids: [{ids}], dim_names: [{names}]}}"

    def __repr__(self) -> str:
        return f"ProcessMesh({list(self.shape)}, {list(self.process_ids)}, {list(self.dim_names)})"

    @cached_property
    def _hash(self) -> int:
        return hash((self.shape, self.process_ids))

    @cached_property
    def _positions(self) -> dict[int, int]:
        return dict(zip(self.process_ids, range(self.size), strict=True))

    def _with_axes_last(self, axes: tuple[int, ...]) -> tuple[NDArray[np.int64], list[int]]:
        """The array with `axes` moved to its end, and the axes that remain before them."""
        moved = [self.axis(axis) for axis in axes]
        refuse_repeats(moved, "Mesh axis")
        fixed = [axis for axis in range(self.array.ndim) if axis not in moved]
        return self.array.transpose(fixed + moved), fixed


def _unnest(nested: ArrayLike) -> tuple[tuple[int, ...], Any]:
    """The shape and row-major ids of a nested list or an array."""
    array = np.array(nested, dtype=object)
    ids = array.reshape(-1).tolist()
    if array.ndim == 0 or any(isinstance(item, list | tuple | np.ndarray) for item in ids):
        raise InputError("Give a mesh as a shape and process ids, or as nested lists of equal length.")
    return (() if array.shape == (0,) else array.shape), ids


def _checked_names(names: Sequence[str] | None, ndim: int) -> tuple[str, ...]:
    if names is None:
        return tuple(f"d{axis}" for axis in range(ndim))
    if isinstance(names, str) or not all(isinstance(name, str) for name in names):
        raise InputError(f"Dimension names must be a list of strings, not {names!r}.")
    if len(names) != ndim:
        raise InputError(f"A mesh of {ndim} dimensions needs {ndim} names, but {len(names)} are given.")
    refuse_repeats(names, "Dimension name")
    return tuple(names)
