"""Attention on CUDA: cuDNN's kernels where they can serve, and our own everywhere else."""

from typing import Any

from cuda_kernels import launch
from cuda_kernels.dtypes import wide
from cuda_kernels.gpu import cudnn_attention, tiled_attention
from cuda_kernels.launch import Array


def attention(
    q: Array, k: Array, v: Array, seed: Array, key_mask: Array = None, **attributes: Any
) -> tuple[Array, Array]:
    if _has_no_scores(q, k):
        batch, queries, heads, group, _ = q.shape
        xp = launch.array_module()
        out = xp.zeros((*q.shape[:-1], v.shape[-1]), q.dtype)
        return out, xp.full((batch, heads, group, queries), float("-inf"), wide(q.dtype))
    given = tiled_attention.Attributes(**attributes)
    fused = cudnn_attention.forward(q, k, v, given) if key_mask is None else None
    return fused or tiled_attention.forward(q, k, v, seed, key_mask, given)


def attention_backward(
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    logsumexp: Array,
    seed: Array,
    key_mask: Array = None,
    **attributes: Any,
) -> tuple[Array, ...]:
    if _has_no_scores(q, k):
        return tuple(launch.array_module().zeros(x.shape, x.dtype) for x in (q, k, v))
    given = tiled_attention.Attributes(**attributes)
    fused = cudnn_attention.backward(grad, q, k, v, out, logsumexp, given) if key_mask is None else None
    return fused or tiled_attention.backward(grad, q, k, v, out, logsumexp, seed, key_mask, given)


def _has_no_scores(q: Array, k: Array) -> bool:
    return 0 in (*q.shape[:-1], k.shape[1])


KERNELS = {"attention": attention, "attention_backward": attention_backward}
