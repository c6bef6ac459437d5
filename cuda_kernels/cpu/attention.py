"""Grouped attention on NumPy, a tile of queries at a time so that the scores are never stored whole."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuda_kernels.cpu.random import Spans, drop_threshold, global_indices, is_kept, random_key
from cuda_kernels.dtypes import INT64, DType, wide

Array = NDArray[Any]

TILE_ROWS = 128  # enough for BLAS, and few enough that a causal mask skips most hidden keys
TILE_SCORES = 1 << 18  # heads are taken together up to this many scores, which stay in the cache


def attention(
    q: Array, k: Array, v: Array, seed: Array, key_mask: Array | None = None, *, scale: float, **attributes: Any
) -> tuple[Array, Array]:
    """The output and each query's log-sum-exp, which is -inf for a query that sees no key."""
    real = wide(q.dtype)
    queries, keys, values = _by_head(q, real, scale), _by_head(k, real), _by_head(v, real)
    out = np.zeros((*queries.shape[:3], v.shape[-1]), real)
    logsumexp = np.full((*queries.shape[:3], 1), -np.inf, real)
    for tile in _tiles(q.shape, k.shape[1], real, seed, key_mask, **attributes):
        weights = tile.scores(queries, keys)
        peak = _zero_where_blind(weights.max(axis=-1, keepdims=True))
        weights -= peak
        np.exp(weights, out=weights)
        total = weights @ np.ones((weights.shape[-1], 1), real)
        sees_a_key = total != 0
        np.log(total, out=logsumexp[tile.rows], where=sees_a_key)
        logsumexp[tile.rows] += peak
        if tile.dropout is not None:
            weights *= tile.dropout
        np.divide(weights @ values[tile.keys], np.where(sees_a_key, total, 1), out=out[tile.rows])
    batch, length, heads, group, _ = q.shape
    logsumexp = logsumexp.reshape(batch, heads, length, group).swapaxes(2, 3).copy()
    return _by_position(out, (*q.shape[:-1], v.shape[-1]), q.dtype), logsumexp


def attention_backward(
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    logsumexp: Array,
    seed: Array,
    key_mask: Array | None = None,
    *,
    scale: float,
    **attributes: Any,
) -> tuple[Array, Array, Array]:
    real = wide(q.dtype)
    queries, keys, values = _by_head(q, real, scale), _by_head(k, real), _by_head(v, real)
    grads = _by_head(grad, real)
    expected = np.vecdot(grads, _by_head(out, real))[..., None]
    shift = _zero_where_blind(logsumexp.swapaxes(2, 3).reshape(expected.shape))
    dq, dk, dv = (np.zeros(x.shape, real) for x in (queries, keys, values))
    for tile in _tiles(q.shape, k.shape[1], real, seed, key_mask, **attributes):
        weights = tile.scores(queries, keys)
        weights -= shift[tile.rows]
        np.exp(weights, out=weights)
        dscores = grads[tile.rows] @ values[tile.keys].mT
        if tile.dropout is not None:
            dscores *= tile.dropout
        dscores -= expected[tile.rows]
        dscores *= weights
        if tile.dropout is not None:
            weights *= tile.dropout
        np.matmul(dscores, keys[tile.keys], out=dq[tile.rows])
        dk[tile.keys] += dscores.mT @ queries[tile.rows]
        dv[tile.keys] += weights.mT @ grads[tile.rows]
    dq *= scale
    return _by_position(dq, q.shape, q.dtype), _by_position(dk, k.shape, k.dtype), _by_position(dv, v.shape, v.dtype)


@dataclass(frozen=True)
class _Tile:
    """Some query rows of some heads, with the keys that they may see. Slices index arrays made by `_by_head`."""

    rows: tuple[slice, slice, slice]
    keys: tuple[slice, slice, slice]
    biases: list[Array]  # 0 for a visible key, -inf for a hidden one
    dropout: Array | None  # 0 for a dropped probability, 1 / (1 - rate) for a kept one

    def scores(self, queries: Array, keys: Array) -> Array:
        scores: Array = queries[self.rows] @ keys[self.keys].mT
        for bias in self.biases:
            scores += bias
        return scores


def _tiles(
    query_shape: tuple[int, ...],
    key_count: int,
    real: DType,
    seed: Array,
    key_mask: Array | None,
    *,
    causal: bool,
    window: int,
    offset: int,
    rate: float,
    salt: int,
    spans: Spans,
) -> Iterator[_Tile]:
    batch, length, heads, group, _ = query_shape
    if batch * heads * group == 0:
        return
    shown, hidden = real.type(0), real.type(-np.inf)
    key_bias = None if key_mask is None else np.where(key_mask, shown, hidden)[:, None, None]
    if rate:
        row_indices = _by_head(global_indices(spans).reshape(batch, length, heads, group, 1), INT64)
    for first_row in range(0, length * group, TILE_ROWS):
        rows = slice(first_row, min(first_row + TILE_ROWS, length * group))
        positions = offset + np.arange(rows.start, rows.stop)[:, None] // group
        stops = np.minimum(positions + 1, key_count) if causal else np.full_like(positions, key_count)
        starts = np.maximum(positions - window + 1, 0) if window > 0 else np.zeros_like(positions)
        keys = slice(int(starts.min()), int(stops.max()))
        if keys.start >= keys.stop:
            continue
        columns = np.arange(keys.start, keys.stop)
        visible = (starts <= columns) & (columns < stops)
        band = [] if visible.all() else [np.where(visible, shown, hidden)]
        for samples, some_heads in _head_groups(batch, heads, max(1, TILE_SCORES // visible.size)):
            dropout = None
            if rate:
                indices = row_indices[samples, some_heads, rows] * key_count + columns
                dropout = is_kept(random_key(seed, salt), indices, drop_threshold(rate)) * real.type(1 / (1 - rate))
            biases = band if key_bias is None else [*band, key_bias[samples, ..., keys]]
            yield _Tile((samples, some_heads, rows), (samples, some_heads, keys), biases, dropout)


def _head_groups(batch: int, heads: int, most: int) -> Iterator[tuple[slice, slice]]:
    """Boxes of at most `most` (sample, head) pairs that cover them all."""
    samples = max(1, most // heads)
    for sample in range(0, batch, samples):
        for head in range(0, heads, most):
            yield slice(sample, sample + samples), slice(head, head + most)


def _by_head(x: Array, dtype: DType, scale: float = 1.0) -> Array:
    """[b, s, kv, (g,) d] as [b, kv, s * g, d]: the queries of a group share their keys, so they form one matrix."""
    batch, length, heads, *group, width = x.shape
    x = x.swapaxes(1, 2)
    x = x.astype(dtype, order="C", copy=False) if scale == 1 else np.multiply(x, scale, dtype=dtype, order="C")
    return x.reshape(batch, heads, length * (group[0] if group else 1), width)


def _by_position(x: Array, shape: tuple[int, ...], dtype: DType) -> Array:
    """The inverse of `_by_head`."""
    batch, length, heads, *rest = shape
    return x.reshape(batch, heads, length, *rest).swapaxes(1, 2).astype(dtype, order="C", copy=False)


def _zero_where_blind(shift: Array) -> Array:
    """A query that sees no key would compute -inf minus -inf."""
    return np.where(shift == -np.inf, 0, shift)


KERNELS = {"attention": attention, "attention_backward": attention_backward}
