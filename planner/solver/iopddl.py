"""The problem format of the IOPDDL contest: a reader, and an exact check that shares nothing with the solver."""

import gzip
import json
import os
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from mesh.errors import InputError
from planner.solver.graph import Array, CostGraph

BLOCK = 1 << 22  # characters read at a time
MAX_CHARACTERS = 1 << 34
MAX_KEPT_CHARACTERS = 1 << 30  # without the lists that repeat

_NUMBERS = re.compile(r"\s*+[-\d][-\d,\s]*+", re.ASCII)


class Instance(NamedTuple):
    """Equal lists of the file are one array."""

    intervals: list[list[int]]
    costs: list[Array]
    usages: list[Array]
    edges: list[list[int]]
    edge_costs: list[Array]
    limit: int | None

    def graph(self) -> CostGraph:
        graph, shaped = CostGraph(), dict[tuple[int, int], Array]()
        for node, (cost, usage, (lo, hi)) in enumerate(zip(self.costs, self.usages, self.intervals, strict=True)):
            graph.add_node(node, cost, usage, (lo, hi))
        for (u, v), cost in zip(self.edges, self.edge_costs, strict=True):
            if (key := (id(cost), len(self.costs[u]))) not in shaped:
                shaped[key] = cost.reshape(key[1], -1)
            graph.add_edge(u, v, shaped[key])
        return graph

    def cost(self, choices: Sequence[int]) -> int:
        total: int = sum(cost.item(choice) for cost, choice in zip(self.costs, choices, strict=True))
        for (u, v), cost in zip(self.edges, self.edge_costs, strict=True):
            total += cost.item(choices[u] * len(self.costs[v]) + choices[v])
        return total

    def peak(self, choices: Sequence[int]) -> tuple[int, int]:
        """The highest usage, and the first time at which it is reached."""
        steps: Counter[int] = Counter()
        for (lo, hi), usage, choice in zip(self.intervals, self.usages, choices, strict=True):
            if lo < hi:
                steps[lo] += usage.item(choice)
                steps[hi] -= usage.item(choice)
        times = sorted(steps)
        levels = zip(accumulate(steps[time] for time in times), times, strict=True)
        return max(levels, key=lambda level: level[0], default=(0, 0))


def read(path: str | os.PathLike[str]) -> Instance:
    """A file whose name ends in .gz is taken as compressed."""
    lists = _Lists()
    try:
        with (gzip.open if Path(path).suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            return _instance(json.loads(lists.skeleton(file)), lists.arrays)
    except InputError as error:
        raise InputError(f"{path} is not a valid problem: {error}") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error.msg} on line {error.lineno}.") from None
    except (UnicodeDecodeError, gzip.BadGzipFile, zlib.error, EOFError, RecursionError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}. Give JSON in UTF-8, or that gzipped and named .gz.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


class _Lists(dict[str, str]):
    """Most of a file is lists of integers that repeat. Each is parsed once, and its place in `arrays` stands for it.

    A key is the text between one closing bracket and the next, and its value is that text with the list replaced.
    """

    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self._places: dict[bytes, int] = {}
        self._kept = 0

    def __missing__(self, text: str) -> str:
        self._keep(len(text))
        self[text] = text
        before, bracket, numbers = text.rpartition("[")
        if bracket and _NUMBERS.fullmatch(numbers):
            with suppress(json.JSONDecodeError):  # the parse of the whole will name the line
                self[text] = f"{before}[{self._place(numbers)}" + "\n" * numbers.count("\n")
        return self[text]

    def _place(self, numbers: str) -> int:
        """One list can follow different text. A digest finds it again without a second copy of the numbers."""
        if (digest := sha256(numbers.encode()).digest()) not in self._places:
            try:
                self.arrays.append(np.array(json.loads(f"[{numbers}]"), np.int64))
            except OverflowError:
                raise InputError("a number is 2⁶³ or more. Mark a pair to avoid with 10¹⁸.") from None
            self._places[digest] = len(self.arrays) - 1
        return self._places[digest]

    def skeleton(self, file: TextIO) -> str:
        parts, rest, characters = [], "", 0
        while block := file.read(max(BLOCK, len(rest))):
            *closed, rest = (rest + block).split("]")
            parts.append("]".join([*map(self.__getitem__, closed), ""]))
            self._keep(len(parts[-1]))
            characters += len(block)
            if characters > MAX_CHARACTERS or len(rest) > MAX_KEPT_CHARACTERS // 4:
                raise InputError(f"it has over {MAX_CHARACTERS >> 30} GiB of text, or a list of over 256 MiB.")
        return "".join([*parts, rest])

    def _keep(self, characters: int) -> None:
        self._kept += characters
        if self._kept > MAX_KEPT_CHARACTERS:
            raise InputError(f"it has over {MAX_KEPT_CHARACTERS >> 30} GiB of text without the lists that repeat.")


def _instance(document: Any, arrays: list[Array]) -> Instance:
    is_negative = [bool(array[array.argmin()] < 0) for array in arrays]

    def rows(name: str, count: int | None = None, signed: bool = False) -> list[Array]:
        found = document
        for key in ("problem", *name.split(".")):
            if not isinstance(found, dict) or key not in found:
                raise InputError(f"it has no problem.{name}.")
            found = found[key]
        if not isinstance(found, list):
            raise InputError(f"{name} must be a list of lists.")
        for at, row in enumerate(found):
            if type(row) is not list or len(row) != 1 or type(row[0]) is not int:
                raise InputError(f"{name}[{at}] must be a list of one or more integers.")
            if is_negative[row[0]] and not signed:
                raise InputError(f"{name}[{at}] has a negative number.")
        if count is not None and len(found) != count:
            raise InputError(f"{name} has {len(found)} lists, and needs {count}: one for each of the {name[:5]}.")
        return [arrays[place] for (place,) in found]

    def sized(name: str, found: list[Array], lengths: list[int]) -> list[Array]:
        for at, (row, length) in enumerate(zip(found, lengths, strict=True)):
            if len(row) != length:
                raise InputError(f"{name}[{at}] has {len(row)} numbers, and needs {length}.")
        return found

    costs = rows("nodes.costs")
    sizes = [len(cost) for cost in costs]
    usages = sized("nodes.usages", rows("nodes.usages", len(sizes)), sizes)
    intervals = sized("nodes.intervals", rows("nodes.intervals", len(sizes), signed=True), [2] * len(sizes))
    ends = rows("edges.nodes")
    edges = [pair.tolist() for pair in sized("edges.nodes", ends, [2] * len(ends))]
    for at, pair in enumerate(edges):
        if max(pair) >= len(sizes):
            raise InputError(f"edges.nodes[{at}] names node {max(pair)}, and there are {len(sizes)}, from 0 up.")
    edge_costs = sized("edges.costs", rows("edges.costs", len(edges)), [sizes[u] * sizes[v] for u, v in edges])
    limit = document["problem"].get("usage_limit")
    if limit is not None and (type(limit) is not int or not 0 <= limit < 1 << 64):
        raise InputError("usage_limit must be an integer from 0 to 2⁶⁴ − 1, or be left out.")
    return Instance([pair.tolist() for pair in intervals], costs, usages, edges, edge_costs, limit)
