"""A graph at a smaller batch or a shorter sequence, from plain data on how it depends on those two lengths."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mesh.errors import InputError
from strategy.graph import Graph, Shape, is_float

Array = np.ndarray[Any, Any]
Lengths = tuple[int, int]  # of the batch and of the sequence
LENGTH_NAMES = ("batch size", "sequence length")


class Slope(NamedTuple):
    """An integer that changes by `slope` with each unit of a length."""

    tensor: int
    position: int  # among the tensor's factors, or among the attributes of the node that makes it
    slope: int


class Power(NamedTuple):
    """A constant that is proportional to (length + offset) ** exponent."""

    tensor: int
    offset: float
    exponent: float


class Dependence(NamedTuple):
    """What follows one length. A constant whose factors shrink keeps its leading elements."""

    smallest: int  # the graph's own length, if that is fixed
    reason: str = ""  # why the length cannot be smaller still
    factors: tuple[Slope, ...] = ()
    attributes: tuple[Slope, ...] = ()
    constants: tuple[Power, ...] = ()


class Sizing(NamedTuple):
    batch: Dependence
    sequence: Dependence


class SizingSource(NamedTuple):
    """Gives a graph's sizing on demand. `objection` asks the model code itself, where that is at hand."""

    learn: Callable[[], Sizing]
    objection: Callable[[Lengths], str | None] = lambda lengths: None

    def renumbered(self, numbers: Mapping[int, int]) -> SizingSource:
        """For a graph that keeps only these tensors, under new indices."""

        def kept(entries: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(one._replace(tensor=numbers[one.tensor]) for one in entries if one.tensor in numbers)

        def learn() -> Sizing:
            return Sizing(*(Dependence(one.smallest, one.reason, *map(kept, one[2:])) for one in self.learn()))

        return self._replace(learn=learn)


def lengths_of(graph: Graph) -> Lengths:
    return graph.batch_size, graph.sequence_length


def sizing_of(graph: Graph) -> Sizing:
    """The first call on a traced graph traces the model again, at several sizes."""
    if graph.sizing is None:
        return Sizing(*(Dependence(length, "the graph was built for one size") for length in lengths_of(graph)))
    return graph.sizing.learn()


def with_sizing(graph: Graph, sizing: Sizing) -> Graph:
    return replace(graph, sizing=SizingSource(lambda: sizing))


def _marked_axes(graph: Graph, marks: Mapping[int, int]) -> dict[int, int]:
    return {
        tensor: next(axis for axis, positions in enumerate(graph.tensors[tensor].axes) if position in positions)
        for tensor, position in marks.items()
    }


def input_shapes(graph: Graph, lengths: Lengths) -> dict[str, Shape]:
    """Sequences that differ by one, as tokens and their targets may, shrink together. Other ones stay."""
    shapes = {tensor: list(graph.tensors[tensor].shape) for tensor in graph.inputs.values()}
    for marks, own, length in zip((graph.batch_axes, graph.sequence_axes), lengths_of(graph), lengths, strict=True):
        for tensor, axis in _marked_axes(graph, marks).items():
            if abs(shapes[tensor][axis] - own) <= 1:
                shapes[tensor][axis] += length - own
    return {name: tuple(shapes[tensor]) for name, tensor in graph.inputs.items()}


def _lengths_in(graph: Graph, shapes: Mapping[str, Shape]) -> Lengths:
    if shapes.keys() != graph.inputs.keys():
        raise InputError(f"The batch must have the inputs {list(graph.inputs)}, not {list(shapes)}.")
    given = {tensor: tuple(shapes[name]) for name, tensor in graph.inputs.items()}
    for tensor, shape in given.items():
        planned = graph.tensors[tensor]
        if len(shape) != len(planned.shape) or 0 in shape:
            raise InputError(f"The input {planned.name!r} has the shape {shape}, but was planned as {planned.shape}.")
    batch, sequence = (
        next((given[tensor][axis] for tensor, axis in _marked_axes(graph, marks).items()), 1)
        for marks in (graph.batch_axes, graph.sequence_axes)
    )
    for what, length, own in zip(LENGTH_NAMES, (batch, sequence), lengths_of(graph), strict=True):
        if length > own:
            raise InputError(f"The {what} is {length}, but the plan is for at most {own}. Plan again for {length}.")
    for name, expected in input_shapes(graph, (batch, sequence)).items():
        if tuple(shapes[name]) != expected:
            raise InputError(
                f"The input {name!r} has the shape {tuple(shapes[name])}, but the plan and the other inputs call for "
                f"{expected}. Only the batch and the sequence may be smaller than planned, and in all inputs alike."
            )
    return batch, sequence


def resized(graph: Graph, shapes: Mapping[str, Shape]) -> Graph:
    """The graph for inputs of these shapes, with the same nodes, tensor indices and factor positions."""
    lengths, planned = _lengths_in(graph, shapes), lengths_of(graph)
    if lengths == planned:
        return graph
    sizing = sizing_of(graph)
    remedy = "Pad the inputs, or plan again for that size."
    for what, length, own, dependence in zip(LENGTH_NAMES, lengths, planned, sizing, strict=True):
        if length < dependence.smallest:
            allowed = f"only {own}" if dependence.smallest == own else f"{dependence.smallest} to {own}"
            raise InputError(f"The {what} is {length}, but the plan takes {allowed}: {dependence.reason}. {remedy}")
    if graph.sizing and (objection := graph.sizing.objection(lengths)):
        raise InputError(f"The plan does not hold at this size: {objection}. {remedy}")
    return at_lengths(graph, sizing, lengths)


def leading(value: Array, factors: Shape, smaller: Shape) -> Array:
    return np.asarray(value.reshape(factors)[tuple(map(slice, smaller))])


def scaled(value: Array, ratio: float) -> Array:
    exact = value.astype(np.float64) * ratio
    return np.asarray(exact if is_float(value.dtype) else np.rint(exact)).astype(value.dtype)


def growth(power: Power, own: int, length: int) -> float:
    """The constant at `length` over the constant at the graph's own."""
    with np.errstate(all="ignore"):
        return float((np.float64(length + power.offset) / (own + power.offset)) ** power.exponent)


def at_lengths(graph: Graph, sizing: Sizing, lengths: Lengths) -> Graph:
    """Applies the sizing without asking whether it holds there."""
    factors: dict[int, list[int]] = {}
    ratios: dict[int, float] = {}
    nodes = list(graph.nodes)
    for dependence, own, length in zip(sizing, lengths_of(graph), lengths, strict=True):
        for tensor, position, slope in dependence.factors:
            factors.setdefault(tensor, list(graph.tensors[tensor].factors))[position] += slope * (length - own)
        for tensor, position, slope in dependence.attributes:
            index = graph.producers[tensor]
            attributes: list[Any] = list(nodes[index].attributes)
            attributes[position] = attributes[position][0], attributes[position][1] + slope * (length - own)
            nodes[index] = nodes[index]._replace(attributes=tuple(attributes))
        for power in dependence.constants:
            ratios[power.tensor] = ratios.get(power.tensor, 1.0) * growth(power, own, length)

    tensors, constants = list(graph.tensors), dict(graph.constants)
    for index, sizes in factors.items():
        whole, remaining = tensors[index], iter(sizes)
        tensors[index] = whole._replace(dims=tuple([tuple([next(remaining) for _ in dim]) for dim in whole.dims]))
        if index in constants:
            kept = leading(constants[index], whole.factors, tuple(sizes))
            constants[index] = np.ascontiguousarray(kept).reshape(tensors[index].shape)
    constants.update({index: scaled(constants[index], ratio) for index, ratio in ratios.items()})
    return replace(graph, tensors=tuple(tensors), nodes=tuple(nodes), constants=constants, sizing=None)
