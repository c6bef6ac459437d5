"""Attention in PyTorch's layout, [batch, heads, sequence, width], as one fused op."""

from math import prod
from typing import Any

import numpy as np

from planner import nn
from planner.frontend.arrays import TracedArray
from planner.frontend.pytorch.masks import Mask
from planner.frontend.pytorch.terms import Captures, matches, narrowest, scalar, settings, uncast
from planner.frontend.shapes import with_rank
from strategy.builder import Term
from strategy.factoring import RESHAPE


def _unrepeated(x: Any) -> Any:
    """Keys or values before each head was repeated for its group of queries."""
    if x.term.op == RESHAPE and (copies := x.term.inputs[0]).op == "copy":
        heads = copies.inputs[0]
        if len(copies.shape) == 5 and heads.shape == (*copies.shape[:2], 1, *copies.shape[3:]):
            batch, count, group, length, width = copies.shape
            if x.shape == (batch, count * group, length, width):
                return TracedArray(heads).reshape(batch, count, length, width)
    return x


def attend(q: Any, k: Any, v: Any, mask: Mask, **options: Any) -> Any:
    fewer = _unrepeated(k), _unrepeated(v)
    if fewer[0].shape[1] == fewer[1].shape[1]:
        k, v = fewer
    masking, bias = mask.options(len(q))
    return nn.attention(q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2), bias=bias, **masking, **options).swapaxes(
        1, 2
    )


def scaled_dot_product_attention(
    q: Any, k: Any, v: Any, given: Any, rate: float, causal: bool, *, scale: Any = None, enable_gqa: bool = False
) -> Any:
    leading = np.broadcast_shapes(q.shape[:-2], *((*x.shape[:-3], 1) if enable_gqa else x.shape[:-2] for x in (k, v)))

    def with_four_axes(x: Any) -> Any:
        """Without an axis of heads, the leading one is the batch."""
        x = with_rank(x, len(leading) + 2)
        if len(leading) < 2:
            return x.reshape(prod(x.shape[:-2]), 1, *x.shape[-2:])
        return x.reshape(prod(x.shape[:-3]), *x.shape[-3:])

    if enable_gqa and len(leading) < 2:
        return NotImplemented
    if any(x.shape[: -2 - (len(leading) > 1)] != leading[: len(leading) - (len(leading) > 1)] for x in (q, k, v)):
        return NotImplemented
    if q.shape[:-2] != leading or k.shape[:-2] != v.shape[:-2]:
        return NotImplemented
    mask = Mask(q.shape[-2], k.shape[-2], high=0 if causal else np.inf)
    if given is not None:
        if len(leading) > 2:
            given = np.broadcast_to(given, (*leading[:-1], *with_rank(given, 3).shape[-3:]))
        given = given if len(leading) == 2 else with_four_axes(given)
        mask.add(given)
        if not mask.is_exact:
            mask = Mask(mask.queries, mask.keys, high=0 if causal else np.inf, biases=[with_rank(given, 4)])
    mixed = attend(with_four_axes(q), with_four_axes(k), with_four_axes(v), mask, scale=scale, dropout=rate)
    return mixed.reshape(*q.shape[:-1], v.shape[-1])


def _matrix_operands(term: Term) -> list[Any] | None:
    """Those of a product `a @ b` of two arrays with four axes."""
    if term.op != "einsum" or len(term.shape) != 4:
        return None
    left, right, result = settings(term)["subscripts"].replace("->", ",").split(",")
    fits = len(left) == 4 and right == result[:2] + left[3] + result[3] and left[:3] == result[:3]
    return [narrowest(TracedArray(one)) for one in term.inputs] if fits else None


def _scaled_product(term: Term) -> tuple[list[Any], float] | None:
    """The queries and the transposed keys, and the product of the scalars that multiply their scores."""
    term = uncast(term)
    if operands := _matrix_operands(term):
        return operands, 1.0
    for op, exponent in (("multiply", 1), ("divide", -1)):
        for found in matches((op, "scores", "factor"), term):
            if (factor := scalar(found["factor"])) and (inner := _scaled_product(found["scores"])):
                return inner[0], inner[1] * factor**exponent
    return None


def _scores(term: Term, mask: Mask) -> tuple[list[Any], dict[str, float]] | None:
    """Takes masks and biases off the scores, and then a soft cap and a scale."""
    term = uncast(term)
    if (kept := mask.add_hiding(term)) is not None:
        return _scores(kept, mask)
    for found in matches(("add", "scores", "added"), term):
        if found["scores"].shape == term.shape and _scores(found["scores"], Mask(mask.queries, mask.keys)):
            mask.add(TracedArray(found["added"]))
            return _scores(found["scores"], mask)
    for found in matches(("multiply", ("tanh", "inner"), "cap"), term):
        if (cap := scalar(found["cap"])) and cap > 0 and (product := _scaled_product(found["inner"])):
            return product[0], {"scale": product[1] * cap, "softcap": cap}
    product = _scaled_product(term)
    return product and (product[0], {"scale": product[1]})


def spelled_out(found: Captures) -> Any:
    """For `softmax(scores) @ values`, with or without dropout."""
    operands, weights = _matrix_operands(found["product"]), found["weights"]
    if not operands or uncast(found["product"].inputs[0]) is not weights:
        return None
    mask = Mask(weights.shape[2], weights.shape[3])
    scores = _scores(found["scores"], mask)
    if not scores or not mask.is_exact or scores[0][0].shape[:3] != weights.shape[:3]:
        return None
    (q, k), options = scores
    return attend(q, k.swapaxes(2, 3), operands[1], mask, dropout=settings(weights).get("rate", 0.0), **options)
