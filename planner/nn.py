"""Layers that run as fused kernels. Each takes traced arrays, and also real NumPy or CuPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mesh.checks import real_number, whole_number
from mesh.errors import InputError
from planner.frontend import indexing, products  # noqa: F401 - they register the NumPy functions used here
from planner.frontend.arrays import RECORDING, TracedArray, traced
from planner.frontend.dtypes import BOOL, INT64, floating, promoted
from planner.frontend.fused import Array, apply, misfit, scope
from planner.frontend.images import avg_pool, batch_norm, conv, conv_transpose, group_norm, max_pool
from planner.frontend.ufuncs import broadcast_shape, elementwise
from strategy.graph import DType, is_float, widened

__all__ = [
    "attention",
    "avg_pool",
    "batch_norm",
    "constant",
    "conv",
    "conv_transpose",
    "cross_entropy",
    "dropout",
    "embedding",
    "erf",
    "experts",
    "gelu",
    "group_norm",
    "layer_norm",
    "linear",
    "log_softmax",
    "logsumexp",
    "max_pool",
    "relu",
    "rms_norm",
    "rotary",
    "scope",
    "sigmoid",
    "silu",
    "softmax",
    "stop_gradient",
    "swiglu",
    "top_k",
    "top_values",
]


def _elementwise(op: str, *inputs: Array, dtype: DType | None = None) -> Array:
    dtype = floating(promoted(*inputs)) if dtype is None else dtype
    if RECORDING.get() is not None:
        return elementwise(op, inputs, dtype)
    shape = broadcast_shape(*(x.shape for x in inputs))
    return apply(op, [np.broadcast_to(x, shape) for x in inputs], shape, dtype)


def _checked_rate(rate: float) -> float:
    if not 0 <= rate < 1:
        raise InputError(f"A dropout rate must be at least 0 and below 1, not {rate}.")
    return float(rate)


def constant(array: Array) -> Array:
    """In a trace, the array as a traced one. What is computed from it then runs on the device and is not stored."""
    return array if RECORDING.get() is None else traced(array)


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """x[..., in], weight[out, in], bias[out] -> [..., out]."""
    if len(weight.shape) != 2 or x.shape[-1:] != weight.shape[1:]:
        raise misfit("linear", "x[..., in] and weight[out, in]", x, weight)
    if RECORDING.get() is not None:
        y = products.einsum("...i,oi->...o", x, weight)
    else:
        y = (x @ weight.T).astype(promoted(x, weight), copy=False)
    return y if bias is None else y + bias


def embedding(table: Array, ids: Array) -> Array:
    """table[rows, width], ids[...] -> [..., width]. Unlike in `table[ids]`, a negative id is an error."""
    if len(table.shape) != 2 or ids.dtype.kind not in "iu":
        raise misfit("embedding", "table[rows, width] and integer ids", table, ids)
    return apply("embedding", [table, ids], (*ids.shape, table.shape[1]), table.dtype)


def softmax(x: Array, axis: int = -1) -> Array:
    rows = np.moveaxis(x, axis, -1)
    return np.moveaxis(apply("softmax", [rows], rows.shape, floating(x.dtype)), -1, axis)


def _shifted(x: Array, axis: Any) -> tuple[Array, Array, Array]:
    """The maximum, x less that, and the log-sum-exp of the latter."""
    largest = stop_gradient(x).max(axis, keepdims=True).astype(floating(x.dtype), copy=False)
    largest = np.where(np.isinf(largest), np.zeros_like(largest), largest)
    shifted = x - largest
    mass = np.exp(shifted).sum(axis, dtype=widened(shifted.dtype), keepdims=True)
    return largest, shifted, np.log(mass).astype(shifted.dtype, copy=False)


def logsumexp(x: Array, axis: Any = -1, keepdims: bool = False) -> Array:
    largest, _, rest = _shifted(x, axis)
    return largest + rest if keepdims else (largest + rest).squeeze(axis)


def log_softmax(x: Array, axis: int = -1) -> Array:
    _, shifted, rest = _shifted(x, axis)
    return shifted - rest


def _norm(function: str, operands: Sequence[Array], eps: float, center: bool) -> Array:
    x = operands[0]
    if not x.shape or any(one.shape != x.shape[-1:] for one in operands[1:]):
        raise misfit(function, "x[..., n] and parameters of shape [n]", *operands)
    return apply("norm", operands, x.shape, floating(promoted(*operands)), eps=float(eps), center=center)


def layer_norm(x: Array, weight: Array, bias: Array | None = None, eps: float = 1e-5) -> Array:
    return _norm("layer_norm", [x, weight] if bias is None else [x, weight, bias], eps, center=True)


def rms_norm(x: Array, weight: Array, eps: float = 1e-6) -> Array:
    return _norm("rms_norm", [x, weight], eps, center=False)


def rotary(x: Array, cos: Array, sin: Array) -> Array:
    """Rotates x[b, s, heads, d] by the tables [s, d / 2] or [b, s, d / 2], pairing element i with i + d / 2."""
    fits = len(x.shape) == 4 and x.shape[3] % 2 == 0 and cos.shape == sin.shape
    if not fits or cos.shape[-2:] != (x.shape[1], x.shape[3] // 2) or cos.shape[:-2] not in ((), (1,), x.shape[:1]):
        raise misfit("rotary", "x[b, s, heads, d] with cos and sin of shape [s, d / 2] or [b, s, d / 2]", x, cos, sin)
    if any(type(table) is TracedArray and table.term.differentiable for table in (cos, sin)):
        raise InputError(
            "nn.rotary gives its tables no gradient, but these depend on a parameter. "
            "Pass them through nn.stop_gradient, or write the rotation with NumPy functions."
        )
    tables = [table if len(table.shape) == 3 else table.reshape(1, *table.shape) for table in (cos, sin)]
    return apply("rotary", [x, *tables], x.shape, floating(x.dtype))


def _score_bias(bias: Array, scores: tuple[int, ...], kv: int) -> Array:
    """As floats [b, kv, g, s, t], where any length may be 1."""
    shape = (1,) * (4 - len(bias.shape)) + tuple(bias.shape)
    fits = len(shape) == 4 and all(own in (1, whole) for own, whole in zip(shape, scores, strict=True))
    if not fits or not (bias.dtype == BOOL or is_float(bias.dtype)):
        raise misfit("attention", f"a bias of floats or booleans that broadcasts to {list(scores)}", bias)
    if bias.dtype == BOOL:
        bias = np.where(constant(bias), np.float32(0), np.float32("-inf"))
    return bias.reshape(shape[0], min(kv, shape[1]), -1, *shape[2:])


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    window: int | None = None,
    key_mask: Array | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    bias: Array | None = None,
    softcap: float | None = None,
) -> Array:
    """q[b, s, heads, d], k[b, t, kv, d], v[b, t, kv, e] -> [b, s, heads, e].

    With `causal`, query i sees the keys up to i, and with a `window` only the last that many of them. `key_mask[b, t]`
    is true for the keys that may be seen. A query that sees no key gives zeros.

    A score is softcap * tanh(scale * q . k / softcap) + bias, where `bias` broadcasts to [b, heads, s, t]. One of
    booleans is true for the scores that count.
    """
    fits = len(q.shape) == len(k.shape) == len(v.shape) == 4 and k.shape[:3] == v.shape[:3]
    if not fits or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]) or q.shape[2] % k.shape[2]:
        raise misfit("attention", "q[b, s, heads, d], k[b, t, kv, d], v[b, t, kv, e], kv dividing heads", q, k, v)
    (b, s, heads, d), (_, t, kv, e) = q.shape, v.shape
    if window is not None and (window < 1 or not causal):
        raise InputError(f"nn.attention takes a window of at least 1, with causal=True, not window={window}.")
    inputs = [q.reshape(b, s, kv, heads // kv, d), k, v]
    if key_mask is not None:
        if key_mask.shape != (b, t) or is_float(key_mask.dtype):  # a float mask may be additive, with 0 for visible
            raise misfit("attention", f"a key_mask of booleans or integers, of shape {[b, t]}", key_mask)
        inputs.append(key_mask if key_mask.dtype == BOOL else key_mask != 0)
    if bias is not None:
        inputs.append(_score_bias(bias, (b, heads, s, t), kv))
    settings = {"causal": bool(causal), "window": int(window or 0), "rate": _checked_rate(dropout)}
    if softcap is not None:
        settings["softcap"] = real_number(softcap, "The softcap of nn.attention, unless None,", 1e-30, 1e30)
    scale = d**-0.5 if scale is None else float(scale)
    out = apply("attention", inputs, (b, s, kv, heads // kv, e), floating(promoted(q, k, v)), scale=scale, **settings)
    return out.reshape(b, s, heads, e)


def dropout(x: Array, rate: float) -> Array:
    rate = _checked_rate(rate)
    return apply("dropout", [x], x.shape, floating(x.dtype), rate=rate) if rate else x


def cross_entropy(logits: Array, labels: Array, *, ignore_index: int = -100, reduction: str = "mean") -> Array:
    """logits[..., classes], labels[...] -> the loss, in float32 or wider. The mean is over the labels not ignored."""
    if not logits.shape or logits.shape[:-1] != labels.shape or labels.dtype.kind not in "iu":
        raise misfit("cross_entropy", "logits[..., classes] and integer labels[...]", logits, labels)
    if reduction not in ("mean", "sum", "none"):
        raise InputError(f"nn.cross_entropy takes the reduction 'mean', 'sum' or 'none', not {reduction!r}.")
    wide = widened(floating(logits.dtype))
    valid = constant(labels) != ignore_index
    losses = apply("cross_entropy", [logits, labels], labels.shape, wide, ignore_index=int(ignore_index))
    losses = np.where(valid, losses, 0)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / np.maximum(valid.sum(dtype=wide), 1)


def _top(function: str, x: Array, k: int, dtype: DType) -> Array:
    if not x.shape or not is_float(x.dtype):
        raise misfit(function, "floats x[..., n]", x)
    k = whole_number(k, f"The k of nn.{function}", 1, x.shape[-1])
    return apply(function, [x], (*x.shape[:-1], k), dtype)


def top_k(x: Array, k: int) -> Array:
    """x[..., n] -> the indices [..., k] of the largest elements, largest first. NaN is largest; ties go in order."""
    return _top("top_k", x, k, INT64)


def top_values(x: Array, k: int) -> Array:
    """The elements that `top_k` names."""
    return _top("top_values", x, k, x.dtype)


def experts(x: Array, gates: Array, ids: Array, gate: Array, up: Array, down: Array) -> Array:
    """x[..., h], gates[..., k], ids[..., k] and the weights gate[e, f, h], up[e, f, h], down[e, h, f] -> [..., h].

    Each token gets the sum over its choices of gates * down[id] @ swiglu(gate[id] @ x, up[id] @ x).
    """
    inputs = [x, gates, ids, gate, up, down]
    fits = len(gate.shape) == 3 and gate.shape == up.shape and down.shape == tuple(gate.shape[i] for i in (0, 2, 1))
    fits = fits and x.shape[-1:] == gate.shape[2:] and len(ids.shape) == len(x.shape) and gates.shape == ids.shape
    if not fits or ids.shape[:-1] != x.shape[:-1] or ids.dtype.kind not in "iu":
        raise misfit(
            "experts", "x[..., h], gates[..., k], integer ids[..., k] and [e, f, h], [e, f, h], [e, h, f]", *inputs
        )
    return apply("experts", inputs, x.shape, floating(promoted(x, gate, up, down)))


def relu(x: Array) -> Array:
    return _elementwise("relu", x, dtype=x.dtype)


def gelu(x: Array, approximate: bool = False) -> Array:
    """With `approximate`, the tanh form."""
    if approximate not in (False, True):
        raise InputError(f"nn.gelu takes approximate=True or False, not {approximate!r}.")
    return _elementwise("gelu_tanh" if approximate else "gelu", x)


def silu(x: Array) -> Array:
    return _elementwise("silu", x)


def swiglu(gate: Array, up: Array) -> Array:
    """silu(gate) * up."""
    return _elementwise("silu_multiply", gate, up)


def sigmoid(x: Array) -> Array:
    return _elementwise("sigmoid", x)


def erf(x: Array) -> Array:
    return _elementwise("erf", x)


def stop_gradient(x: Array) -> Array:
    return _elementwise("stop_gradient", x, dtype=x.dtype)
