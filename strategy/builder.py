"""Records a model as logical ops on shaped values. Every front end feeds this builder."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from mesh.errors import InputError, suggest
from strategy.factoring import CONSTANT, INPUT, PARAMETER, RESHAPE, TRANSPOSE, Term, factor
from strategy.graph import UPDATE, Attribute, Attributes, DType, Graph, Shape, is_float

__all__ = ["GraphBuilder", "Term"]

_SAMPLED_ELEMENTS = 64  # constants are looked up by this many of their elements, then compared in full


class GraphBuilder:
    """The caller states each op's shape and dtype, and sees to it that the operands suit the op's signature."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.scope = ""  # the prefix of the names of the ops recorded from now on
        self.terms: list[Term] = []
        self.parameters: dict[str, Term] = {}
        self.inputs: dict[str, Term] = {}
        self._shared: dict[Hashable, Term] = {}
        self._arrays: dict[Hashable, list[Term]] = {}

    def _add(
        self, op: str, name: str, inputs: tuple[Term, ...], shape: Shape, dtype: DType, attributes: Attributes = ()
    ) -> Term:
        if 0 in shape:
            raise InputError(f"{name} has the shape {shape}, which holds no elements. Every size must be at least 1.")
        term = Term(len(self.terms), op, name, inputs, shape, dtype, attributes)
        self.terms.append(term)
        return term

    def parameter(self, name: str, shape: Shape, dtype: DType) -> Term:
        term = self.parameters[name] = self._add(PARAMETER, name, (), shape, dtype)
        term.derived, term.differentiable = False, is_float(dtype)
        return term

    def tie(self, name: str, parameter: Term) -> None:
        """Gives a parameter one more name."""
        self.parameters[name] = parameter

    def input(self, name: str, shape: Shape, dtype: DType) -> Term:
        term = self.inputs[name] = self._add(INPUT, name, (), shape, dtype)
        return term

    def constant(self, array: np.ndarray[Any, Any]) -> Term:
        """A copy of the array. Equal arrays are one constant.

        Equal scalars stay apart, since the 2 of `x * 2` must not follow the 2 of `x / len(x)` to another batch size.
        They still count as equal where subexpressions are compared.
        """
        sample = array.flat[:: array.size // _SAMPLED_ELEMENTS + 1].tobytes()
        alike = self._arrays.setdefault((array.shape, array.dtype, sample), [])
        equal = next((term for term in alike if _same_bits(term.value, array)), None)
        if equal is not None and array.ndim:
            return equal
        term = self._add(CONSTANT, "constant", (), array.shape, array.dtype)
        if equal is None:
            term.value = np.array(array, order="C")
            term.value.flags.writeable = False
            alike.append(term)
        else:
            term.value, term.identity = equal.value, equal.identity
        return term

    def apply(self, op: str, inputs: Sequence[Term], shape: Shape, dtype: DType, **attributes: Attribute) -> Term:
        """One of `strategy.ops.OPS`."""
        return self._record(op, self._name(op, inputs), tuple(inputs), shape, dtype, tuple(sorted(attributes.items())))

    def reshape(self, term: Term, shape: Shape) -> Term:
        if prod(shape) != prod(term.shape):
            raise InputError(f"An array of shape {term.shape} cannot be reshaped to {shape}: the sizes differ.")
        if term.op == RESHAPE:
            term = term.inputs[0]
        return term if shape == term.shape else self._record(RESHAPE, term.name, (term,), shape, term.dtype, ())

    def transpose(self, term: Term, order: tuple[int, ...]) -> Term:
        if term.op == TRANSPOSE:
            earlier: Any = term.attributes[0][1]
            term, order = term.inputs[0], tuple([earlier[axis] for axis in order])
        if order == tuple(range(len(order))):
            return term
        shape = tuple([term.shape[axis] for axis in order])
        return self._record(TRANSPOSE, term.name, (term,), shape, term.dtype, (("order", order),))

    def _record(
        self, op: str, name: str, inputs: tuple[Term, ...], shape: Shape, dtype: DType, attributes: Attributes
    ) -> Term:
        if all(term.derived for term in inputs) and not dict(attributes).get("rate"):  # random ops differ each time
            key = (op, tuple([term.identity for term in inputs]), shape, dtype, attributes)
            if key not in self._shared:
                self._shared[key] = self._add(op, name, inputs, shape, dtype, attributes)
            return self._shared[key]
        result = self._add(op, name, inputs, shape, dtype, attributes)
        result.derived = False
        if op != "stop_gradient" and is_float(dtype):
            result.differentiable = any(term.differentiable for term in inputs)
        return result

    def _name(self, op: str, inputs: Sequence[Term]) -> str:
        modules = [term.name.rpartition(".")[0] for term in inputs if term.stored.op == PARAMETER]
        if self.scope and len(modules) > 1 and set(modules) == {self.scope}:
            return self.scope
        name = op
        for term in inputs:
            if term.stored.op == PARAMETER:
                name = term.name.removesuffix(".weight")
                if f".{self.scope}." in f".{name}.":
                    return name
                break
        return f"{self.scope}.{name}" if self.scope else name

    def build(
        self,
        outputs: Mapping[str, Term],
        *,
        loss: bool,
        batch_axes: Mapping[str, int],
        sequences: Collection[str] | None = None,
    ) -> Graph:
        """With `loss`, the first output is one and all float parameters but buffers train. `batch_axes` is by name."""
        images = self._images()
        sequence_axes = {
            name: int(axis == 0)
            for name, axis in batch_axes.items()
            if len(self.inputs[name].shape) >= (3 if is_float(self.inputs[name].dtype) else 2)
            and (sequences is None or name in sequences)
            and self.inputs[name] not in images
        }
        graph = factor(self, {**outputs, **self._assignments(outputs)}, loss, batch_axes, sequence_axes)
        return replace(graph, trainable=graph.trainable.difference(graph.updates))

    def _images(self) -> set[Term]:
        """What a convolution reads with its axes in place. The second of those counts channels, not tokens."""
        found: set[Term] = set()
        for term in reversed(self.terms):
            if term.op in ("conv", "conv_transpose"):
                found.add(term.inputs[0])
            elif term in found and term.op != TRANSPOSE:
                found.update(one for one in term.inputs if term.op == RESHAPE or one.shape[:2] == term.shape[:2])
        return found

    def _assignments(self, outputs: Mapping[str, Term]) -> dict[str, Term]:
        assignments, names = {}, dict[Term, str]()
        for key, new in outputs.items():
            if not key.startswith(UPDATE):
                continue
            if (name := key.removeprefix(UPDATE)) not in self.parameters:
                raise InputError(f"The output {key!r} names no parameter. {suggest(name, self.parameters)}")
            old = self.parameters[name]
            if new.shape != old.shape:
                raise InputError(f"The output {key!r} must have the parameter's shape {old.shape}, not {new.shape}.")
            if names.setdefault(old, key) != key:
                raise InputError(f"The outputs {names[old]!r} and {key!r} update one tied parameter. Keep one.")
            assignments[key] = self.apply("assign", [old, new], old.shape, old.dtype)
        return assignments


def _same_bits(a: np.ndarray[Any, Any], b: np.ndarray[Any, Any]) -> bool:
    bits = f"u{a.itemsize}"
    return a.size < _SAMPLED_ELEMENTS or bool((a.view(bits) == b.view(bits)).all())
