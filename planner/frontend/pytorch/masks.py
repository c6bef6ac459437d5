"""Reads an attention mask as what a fused kernel takes: a causal band, a mask of keys, and a bias for the rest."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce
from math import inf
from typing import Any

import numpy as np

from planner.frontend.arrays import TracedArray, traced
from planner.frontend.dtypes import BOOL
from planner.frontend.pytorch.terms import known, scalar, uncast
from planner.frontend.shapes import with_rank
from planner.frontend.ufuncs import rows_and_columns
from strategy.builder import Term
from strategy.factoring import RESHAPE

_HIDING = -1e9  # added to a score, this much leaves its key no weight
_EVERYTHING = (-inf, inf)


@dataclass
class Mask:
    """The arrays broadcast to [batch, heads, queries, keys]. A query i sees the keys j with low <= j - i <= high."""

    queries: int
    keys: int
    low: float = -inf
    high: float = inf
    visible: list[Any] = field(default_factory=list)
    biases: list[Any] = field(default_factory=list)
    has_penalty: bool = False  # some keys are hidden by a large finite number, and not by -inf

    @property
    def is_exact(self) -> bool:
        """A query whose keys all have the penalty attends to all of them, where a fused kernel gives it zeros.

        Padding under a causal mask makes such queries, and so may an additive mask that is not understood.
        """
        by_query = self.high < inf or self.low > -inf or any(one.shape[2] > 1 for one in self.visible)
        unknown = [one for one in self.biases if one.term.derived and one.shape[2] > 1]
        hides = any((values := known(one.term)) is None or values.min() <= _HIDING for one in unknown)
        return not hides and not (self.has_penalty and by_query and (self.visible or self.queries > self.keys))

    def add(self, mask: TracedArray) -> None:
        """A boolean mask of what is visible, or a float one that is added to the scores."""
        term = _source(mask.term)
        if term.dtype == BOOL:
            self._add_conditions(term)
        elif (kept := self.add_hiding(term)) is not None:
            self.add(TracedArray(kept))
        elif term.op == "add" and any(_source(one).op == "where" for one in term.inputs):
            for operand in term.inputs:
                self.add(TracedArray(operand))
        elif (values := known(term)) is None or values.any():
            self.biases.append(with_rank(TracedArray(term), 4))

    def add_hiding(self, term: Term) -> Term | None:
        """For a choice between some term and a penalty, takes up the condition and returns that term."""
        for kept in (1, 2) if term.op == "where" else ():
            penalty = scalar(_source(term.inputs[3 - kept]))
            if penalty is not None and penalty <= _HIDING:
                condition = term.inputs[0]
                self._add_conditions(condition if kept == 1 else _negation(condition))
                self.has_penalty |= penalty > -inf
                return term.inputs[kept]
        return None

    def _add_conditions(self, term: Term) -> None:
        for condition in _conditions(term):
            array = with_rank(TracedArray(condition), 4)
            band = _band(condition, self.queries, self.keys)
            if band is None or band[1] not in (0, inf):
                self.visible.append(array)
            else:
                self.low, self.high = max(self.low, band[0]), min(self.high, band[1])

    def options(self, batch: int) -> tuple[dict[str, Any], Any]:
        """The keywords of `nn.attention`, and what they leave to a bias, or None."""
        causal, others = self.high == 0, [one for one in self.visible if one.shape[1:3] != (1, 1)]
        options: dict[str, Any] = {"causal": causal}
        if causal and -inf < self.low <= 0:
            options["window"] = 1 - int(self.low)
        elif self.low > -inf:
            rows, columns = rows_and_columns(self.queries, self.keys)
            others.append(with_rank(columns >= rows + int(self.low), 4))
        if of_keys := [one for one in self.visible if one.shape[1:3] == (1, 1)]:
            seen = reduce(np.logical_and, of_keys)
            options["key_mask"] = np.broadcast_to(seen.reshape(len(seen), -1), (batch, self.keys))
        bias = reduce(np.add, self.biases) if self.biases else None
        if others:
            seen = reduce(np.logical_and, others)
            bias = seen if bias is None else np.where(seen, bias, -inf)
        return options, bias


def _source(term: Term) -> Term:
    """The term before broadcasts, casts between floats, leading axes of size 1 and slices that take everything."""
    while True:
        source = term.inputs[0] if len(term.inputs) == 1 else term
        if source is term:
            return term
        is_copy = term.op == "copy" and (source.dtype == term.dtype or uncast(term) is not term)
        is_padded = term.op == RESHAPE and term.shape == (1,) * (len(term.shape) - len(source.shape)) + source.shape
        is_whole = term.op == "slice" and term.shape == source.shape and dict(term.attributes)["step"] == 1
        if not (is_copy or is_padded or is_whole):
            return term
        term = source


def _negation(condition: Term) -> Term:
    source = _source(condition)
    return source.inputs[0] if source.op == "logical_not" else traced(~TracedArray(source)).term


def _conditions(term: Term) -> Iterator[Term]:
    """The operands of a conjunction. `tril` records one as `where(condition, x, False)`."""
    term = _source(term)
    is_choice = term.op == "where" and scalar(term.inputs[2]) == 0 and term.inputs[1].dtype == BOOL
    if term.op == "logical_and" or is_choice:
        for operand in term.inputs[:2]:
            yield from _conditions(operand)
    else:
        yield term


def _band(condition: Term, queries: int, keys: int) -> tuple[float, float] | None:
    """The range of key minus query positions in which a known condition holds, if that describes it."""
    if condition.op in ("less", "less_equal", "equal") and (band := _compared(condition, queries, keys)):
        return band
    if (values := known(condition)) is None:
        return None
    if values.all():
        return _EVERYTHING
    if values.shape[-2:] != (queries, keys) or queries != keys:
        return None
    width = int(values.reshape(-1, keys)[-1].sum())
    if not width or (values != (np.tri(keys, dtype=bool) & ~np.tri(keys, k=-width, dtype=bool))).any():
        return None
    return (-inf if width == keys else 1 - width), 0


def _compared(condition: Term, queries: int, keys: int) -> tuple[float, float] | None:
    """Decides from the two vectors that are compared, so that no matrix of a long sequence is ever made."""
    left, right = (known(one) for one in condition.inputs)
    if left is None or right is None or min(left.ndim, right.ndim) < 2:
        return None
    if condition.op == "equal":
        return _EVERYTHING if left.min() == left.max() == right.min() == right.max() else None
    slack = int(condition.op == "less")
    for of_keys, of_queries, sign in ((left, right, 1), (right, left, -1)):
        if of_keys.shape[-2:] == (1, keys) and of_queries.shape[-2:] == (queries, 1) and left.dtype.kind == "i":
            first, second = of_keys - np.arange(keys), of_queries - np.arange(queries)[:, None]
            if right.dtype.kind == "i" and first.min() == first.max() and second.min() == second.max():
                bound = int(second.min() - first.min()) - sign * slack
                # With one query and one key, both readings fit the shapes. The one that gives a causal band is meant.
                if sign < 0 or bound == 0 or queries > 1 or keys > 1:
                    return (-inf, bound) if sign > 0 else (bound, inf)
    return None
