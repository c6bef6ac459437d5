"""Learns a graph's `Sizing` by tracing its model again at other sizes, and comparing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache, lru_cache
from itertools import accumulate, product

import numpy as np

from strategy.graph import Dims, Graph, Operand, Shape, is_float
from strategy.sizing import (
    LENGTH_NAMES,
    Array,
    Dependence,
    Lengths,
    Power,
    Sizing,
    SizingSource,
    Slope,
    at_lengths,
    growth,
    input_shapes,
    leading,
    lengths_of,
    scaled,
)

Retrace = Callable[[Mapping[str, Shape]], Graph]

_EXPONENTS = (1, -1, 0.5, -0.5, 2, -2)
_DENOMINATORS = (1, 2**20)  # of a power's offset: 2 n + 1 has the offset 1/2
_ROUNDINGS = 4  # a scaled constant has been rounded before and after, and so has the one it is compared with


class _MismatchError(Exception):
    """A trace at another size is not what a sizing can predict. The message says how."""


def with_probing(graph: Graph, retrace: Retrace) -> Graph:
    """`retrace` gives the same model's graph for other input shapes. It is not called until a sizing is needed."""
    prober = _Prober(graph, retrace)
    learn = cache(prober.learn)
    return replace(graph, sizing=SizingSource(learn, cache(lambda lengths: prober.objection(learn(), lengths))))


class _Prober:
    def __init__(self, graph: Graph, retrace: Retrace) -> None:
        self._graph, self._retrace = graph, retrace
        self._own = lengths_of(graph)
        self._probe = lru_cache(maxsize=3)(self._trace)

    def _trace(self, lengths: Lengths) -> Graph:
        try:
            with np.errstate(all="ignore"):
                return self._retrace(input_shapes(self._graph, lengths))
        except Exception as error:  # the model's own code, which may fail in any way at a size it was not meant for
            raise _MismatchError(f"tracing fails ({str(error).rstrip('.') or type(error).__name__})") from error

    def _changed(self, which: int, length: int) -> Lengths:
        return (self._own[0], length) if which else (length, self._own[1])

    def objection(self, sizing: Sizing, lengths: Lengths) -> str | None:
        try:
            probe = self._probe(lengths)
            _check_equal(self._graph, sizing, lengths, probe)
        except _MismatchError as mismatch:
            return self._at(lengths, mismatch)
        return None

    def _at(self, lengths: Lengths, mismatch: _MismatchError) -> str:
        changed = zip(LENGTH_NAMES, lengths, self._own, strict=True)
        return f"at {' and '.join(f'{what} {length}' for what, length, own in changed if length != own)}, {mismatch}"

    def learn(self) -> Sizing:
        sizing = Sizing(self._dependence(0), self._dependence(1))
        ranges = [(one.smallest, own) for one, own in zip(sizing, self._own, strict=True)]
        if all(smallest < own for smallest, own in ranges):
            corner, inside = zip(*((low, low + (own - low) * 5 // 7) for low, own in ranges), strict=True)
            for batch, sequence in dict.fromkeys((inside, corner)):
                if reason := self.objection(sizing, (batch, sequence)):
                    sizing = sizing._replace(sequence=Dependence(self._own[1], reason))
                    break
        self._probe.cache_clear()
        return sizing

    def _dependence(self, which: int) -> Dependence:
        own = self._own[which]
        if own == 1:
            return Dependence(1)
        # A factor that shrinks to 1 vanishes from a trace, so a short length is fitted on longer ones.
        reasons = []
        for lengths in dict.fromkeys([(own - 1, own // 2), (own - 1, own - 2), (own + 1, own + 2), (own - 1,)]):
            if min(lengths) < 2:
                continue
            try:
                probes = {length: self._probe(self._changed(which, length)) for length in lengths}
                return self._with_range(which, _fit(self._graph, own, probes), lengths)
            except _MismatchError as mismatch:
                reasons.append(f"at another {LENGTH_NAMES[which]}, {mismatch}")
        return Dependence(own, reasons[0])

    def _with_range(self, which: int, dependence: Dependence, fitted: Sequence[int]) -> Dependence:
        """Goes down through the fitted lengths to 1, and after a failure bisects for the smallest that holds."""
        own = self._own[which]
        fixed = Dependence(self._own[1 - which])
        sizing = Sizing(fixed, dependence) if which else Sizing(dependence, fixed)
        ladder = sorted({length for length in (own - 1, *fitted, 2, 1) if 0 < length < own}, reverse=True)
        good, bad, reason = own, 0, ""
        while good - bad > 1:
            length = (good + bad) // 2 if bad else ladder.pop(0)
            if objection := self.objection(sizing, self._changed(which, length)):
                bad, reason = length, objection
            else:
                good = length
        return dependence._replace(smallest=good, reason=reason) if good < own else Dependence(own, reason)


def _counterparts(graph: Graph, probe: Graph) -> dict[int, int]:
    """For each tensor, the probe's that does its job. Several may share one, where sizes happen to agree."""
    if list(graph.outputs) != list(probe.outputs) or list(graph.parameters) != list(probe.parameters):
        raise _MismatchError("the model has other outputs or parameters")
    found = {index: probe.parameters[name] for name, index in graph.parameters.items()}
    found |= {index: probe.inputs[name] for name, index in graph.inputs.items()}

    def pair(operands: Sequence[Operand], others: Sequence[Operand]) -> None:
        for (index, _), (other, _) in zip(operands, others, strict=True):
            if found.setdefault(index, other) != other or (index in graph.constants) != (other in probe.constants):
                raise _MismatchError(f"the model runs other ops around {graph.tensors[index].name}")

    pair([*graph.outputs.values()], [*probe.outputs.values()])
    for node in reversed(graph.nodes):
        place = probe.producers.get(found[node.output])
        if place is None or (twin := probe.nodes[place]).op != node.op or len(twin.inputs) != len(node.inputs):
            raise _MismatchError(f"the model runs other ops in place of {node.name}")
        pair(node.inputs, twin.inputs)
    return found


def _fit(graph: Graph, own: int, probes: Mapping[int, Graph]) -> Dependence:
    """Slopes come from the first probe, whose length is one away. The other is checked, and settles powers."""
    counterparts = {length: _counterparts(graph, probe) for length, probe in probes.items()}

    def slopes(length: int) -> tuple[tuple[Slope, ...], tuple[Slope, ...]]:
        probe, twins = probes[length], counterparts[length]
        factors: list[Slope] = []
        attributes: list[Slope] = []
        for index, tensor in enumerate(graph.tensors):
            other = probe.tensors[twins[index]]
            if tensor.dims != other.dims:
                if index in graph.weights or list(map(len, tensor.dims)) != list(map(len, other.dims)):
                    raise _MismatchError(f"{tensor.name} has the factors {other.dims} in place of {tensor.dims}")
                factors += _slopes(graph, index, tensor.factors, other.factors, length - own)
        for node in graph.nodes:
            twin = probe.nodes[probe.producers[twins[node.output]]]
            if node.attributes != twin.attributes:
                values, others = ([value for _, value in one.attributes] for one in (node, twin))
                attributes += _slopes(graph, node.output, values, others, length - own)
        return tuple(factors), tuple(attributes)

    (factors, attributes), *others = map(slopes, probes)
    for other in others:
        if differing := ({*factors} ^ {*other[0]}) | ({*attributes} ^ {*other[1]}):
            raise _MismatchError(f"{graph.tensors[min(differing).tensor].name} does not change in step with the length")
    powers = (_power(graph, index, own, probes, counterparts) for index in graph.constants)
    return Dependence(1, "", factors, attributes, tuple(filter(None, powers)))


def _slopes(graph: Graph, index: int, values: Sequence[object], others: Sequence[object], by: int) -> Iterator[Slope]:
    for position, (value, other) in enumerate(zip(values, others, strict=False)):
        if value != other:
            if type(value) is not int or type(other) is not int:
                raise _MismatchError(f"{graph.tensors[index].name} has the setting {other!r} in place of {value!r}")
            yield Slope(index, position, (other - value) // by)


def _power(
    graph: Graph, index: int, own: int, probes: Mapping[int, Graph], counterparts: Mapping[int, Mapping[int, int]]
) -> Power | None:
    """How a constant scales, judged by the elements that it has in common with each probe's."""
    pairs = {}
    for length, probe in probes.items():
        sides = [(graph, index), (probe, counterparts[length][index])]
        common = tuple(map(min, *(one.tensors[tensor].factors for one, tensor in sides)))
        pairs[length] = [leading(one.constants[tensor], one.tensors[tensor].factors, common) for one, tensor in sides]
    if all(_close(*pair) for pair in pairs.values()):
        return None
    length, (value, other) = [*pairs.items()][-1]
    with np.errstate(all="ignore"):
        largest = np.argmax(np.abs(value))
        ratio = np.float64(other.flat[largest]) / np.float64(value.flat[largest])
        for denominator, exponent in product(_DENOMINATORS, _EXPONENTS):
            base = ratio ** (1 / exponent)
            offset = Fraction(np.nan_to_num((base * own - length) / (1 - base))).limit_denominator(denominator)
            power = Power(index, float(offset), float(exponent))
            if all(_close(scaled(one, growth(power, own, at)), theirs) for at, (one, theirs) in pairs.items()):
                return power
    raise _MismatchError(f"{_constant(graph, index)} changes, and neither by losing its last elements nor by a power")


def _constant(graph: Graph, index: int) -> str:
    readers = [f" that {graph.nodes[read.node].name} reads" for read in graph.readers[index]]
    return f"the constant of shape {graph.tensors[index].shape}{''.join(readers[:1])}"


def _close(value: Array, other: Array) -> bool:
    if np.array_equal(value, other):
        return True
    if value.shape != other.shape or not is_float(value.dtype):
        return False
    tolerance = _ROUNDINGS * float(np.spacing(np.ones((), value.dtype)))
    return np.allclose(value.astype(np.float64), other.astype(np.float64), rtol=tolerance, atol=0, equal_nan=True)


@lru_cache(maxsize=1024)
def _without_ones(dims: Dims, axes: Dims) -> tuple[Dims, Dims]:
    """A tensor's dimensions and a view of it, as a trace has them: with no factors of 1."""
    factors = sum(dims, ())
    places = list(accumulate((size != 1 for size in factors), initial=0))
    return (
        tuple(tuple(size for size in dim if size != 1) for dim in dims),
        tuple(tuple(places[position] for position in dim if factors[position] != 1) for dim in axes),
    )


def _check_equal(graph: Graph, sizing: Sizing, lengths: Lengths, probe: Graph) -> None:
    twins = _counterparts(graph, probe)
    try:
        expected = at_lengths(graph, sizing, lengths)
    except ValueError:
        raise _MismatchError("a constant would have to grow or to be empty") from None

    def check(name: str, operands: Sequence[Operand], others: Sequence[Operand]) -> None:
        for operand, other in zip(operands, others, strict=True):
            tensor, twin = expected.tensors[operand.tensor], probe.tensors[other.tensor]
            if _without_ones(tensor.dims, operand.axes) != (twin.dims, other.axes) or tensor.dtype != twin.dtype:
                raise _MismatchError(f"{name} reads {tensor.name} in another shape or type")

    check("the result", [*expected.outputs.values()], [*probe.outputs.values()])
    for node in expected.nodes:
        twin = probe.nodes[probe.producers[twins[node.output]]]
        if node.attributes != twin.attributes:
            raise _MismatchError(f"{node.name} has the settings {dict(twin.attributes)}, not {dict(node.attributes)}")
        check(node.name, node.inputs, twin.inputs)
    for index, value in expected.constants.items():
        if not _close(value, probe.constants[twins[index]]):
            raise _MismatchError(f"{_constant(graph, index)} has other values")
