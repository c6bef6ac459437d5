"""Rotary position embedding, as one formula on the two halves of each head."""

from typing import Any

from cuda_kernels import launch
from cuda_kernels.gpu.elementwise import evaluate
from cuda_kernels.launch import Array


def _rotate(_: Any, first: Any, second: Any, cos: Any, sin: Any) -> tuple[Any, Any]:
    return first * cos - second * sin, second * cos + first * sin


def rotary(x: Array, cos: Array, sin: Array, *, inverse: bool) -> Array:
    y = launch.empty(x.shape, x.dtype)
    half = x.shape[-1] // 2
    # Swapping the halves reverses the rotation.
    halves = (slice(half, None), slice(half)) if inverse else (slice(half), slice(half, None))
    operands = *(x[..., cut] for cut in halves), cos[:, :, None], sin[:, :, None]
    evaluate(_rotate, operands, [y[..., cut] for cut in halves])
    return y


KERNELS = {"rotary": rotary}
