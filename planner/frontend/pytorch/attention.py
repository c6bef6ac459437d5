"""Attention in PyTorch's layout, [batch, heads, sequence, width], as one fused op."""

from math import prod
from typing import Any

import numpy as np

from planner import nn
from planner.frontend.arrays import TracedArray
from planner.frontend.pytorch.masks import Mask
from planner.frontend.pytorch.terms import matches
from planner.frontend.shapes import with_rank


def _unrepeated(x: Any) -> Any:
    """Keys or values before each head was repeated for its group of queries."""
    for found in matches(("reshape", ("as", "copies", ("copy", "heads"))), x.term):
        copies, heads = found["copies"], found["heads"]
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
    if bias is not None:
        options["bias"] = bias
    return nn.attention(*(one.swapaxes(1, 2) for one in (q, k, v)), **masking, **options).swapaxes(1, 2)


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
        mask.add(given if len(leading) == 2 else with_four_axes(given))
    mixed = attend(*map(with_four_axes, (q, k, v)), mask, scale=scale, dropout=rate)
    return mixed.reshape(*q.shape[:-1], v.shape[-1])
