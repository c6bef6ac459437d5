"""Conversions that the messages of graphs and plans share."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeVar

from mesh.checks import refuse_repeats
from strategy import plan_pb2
from strategy.graph import Dims

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


def write_nested(rows: Iterable[Sequence[int]]) -> list[plan_pb2.Integers]:
    return [plan_pb2.Integers(values=row) for row in rows]


def read_nested(rows: Iterable[plan_pb2.Integers]) -> Dims:
    return tuple([tuple(row.values) for row in rows])


def read_mapping(pairs: Iterable[tuple[K, V]], what: str) -> dict[K, V]:
    items = list(pairs)
    refuse_repeats([key for key, _ in items], what)
    return dict(items)


def read_record(record: type[V], message: Any, **converted: Any) -> V:
    """A named tuple from the message's fields of the same names, but for those given."""
    names: tuple[str, ...] = vars(record)["_fields"]
    return record(**{name: getattr(message, name) for name in names} | converted)
