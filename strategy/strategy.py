"""How many slices an op cuts its inputs into, as MindSpore's Strategy says it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mesh.checks import whole_number, whole_numbers
from mesh.errors import InputError


class Slices(tuple[Any, ...]):
    """A tuple that also equals a list of the same items."""

    def __eq__(self, other: object) -> bool:
        return super().__eq__(tuple(other) if isinstance(other, list) else other)

    def __ne__(self, other: object) -> bool:
        return super().__ne__(tuple(other) if isinstance(other, list) else other)

    __hash__ = tuple.__hash__


@dataclass(frozen=True, init=False, repr=False)
class Strategy:
    """A pipeline stage and, for each input of an op, the number of slices of each dimension."""

    stage: int
    inputs: tuple[tuple[int, ...], ...]

    def __init__(self, stage: int, inputs: Iterable[Iterable[int]]) -> None:
        rows: Any = inputs.tolist() if isinstance(inputs, np.ndarray) else inputs
        if not isinstance(rows, Iterable) or isinstance(rows, str):
            raise InputError(f"A strategy has a list of slices for each input, as in [[2, 4], [4, 1]], not {inputs!r}.")
        slices = Slices(Slices(whole_numbers(row, "a number of slices", 1)) for row in rows)
        object.__setattr__(self, "stage", whole_number(stage, "A strategy's stage", 0))
        object.__setattr__(self, "inputs", slices)

    @property
    def input_count(self) -> int:
        return len(self.inputs)

    def __repr__(self) -> str:
        return f"Strategy(stage={self.stage}, inputs={[list(row) for row in self.inputs]})"
