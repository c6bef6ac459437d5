"""Convolution and pooling, and the sums of batch norm and group norm. `cuda_kernels.convolution` has the geometry."""

from typing import Any

import torch
from torch import Tensor

from cuda_kernels.convolution import Pair
from planner.pytorch.kernels.common import row_blocks, wide
from strategy.ops.windows import window_count

_aten = torch.ops.aten


def conv(x: Tensor, weight: Tensor, *, size: Pair, stride: Pair, padding: Pair, dilation: Pair) -> Tensor:
    shape = (len(x), *weight.shape[:2], *size)
    if not (x.numel() and weight.numel()):
        return x.new_zeros(shape)
    y = torch.conv2d(x.flatten(1, 2), weight.flatten(0, 1), None, stride, padding, dilation, len(weight))
    return y[..., : size[0], : size[1]].reshape(shape)


def _conv_gradient(y: Tensor, x: Tensor, weight: Tensor, which: int, **geometry: Pair) -> Tensor:
    """Of x or of the weight. Of that one, only the shape is read."""
    like = (x, weight)[which]
    if not (y.numel() and x.numel()):
        return y.new_zeros(like.shape)
    stride, padding, dilation = (geometry[name] for name in ("stride", "padding", "dilation"))
    # A transposed convolution with a large output padding has fewer windows than its result has room for.
    counts = map(window_count, x.shape[3:], weight.shape[3:], stride, padding, dilation)
    height, width = (count - own for count, own in zip(counts, y.shape[3:], strict=True))
    y = torch.nn.functional.pad(y, (0, width, 0, height)) if height or width else y
    operands = y.flatten(1, 2), x.flatten(1, 2), weight.flatten(0, 1), None
    wanted = [which == 0, which == 1, False]
    found = _aten.convolution_backward(*operands, stride, padding, dilation, False, (0, 0), len(weight), wanted)
    return found[which].reshape(like.shape)


def conv_transpose(y: Tensor, weight: Tensor, *, size: Pair, **geometry: Pair) -> Tensor:
    return _conv_gradient(y, y.new_empty((len(y), len(weight), weight.shape[2], *size)), weight, 0, **geometry)


def conv_weight_backward(y: Tensor, x: Tensor, *, size: Pair, **geometry: Pair) -> Tensor:
    return _conv_gradient(y, x, x.new_empty((*y.shape[1:3], x.shape[2], *size)), 1, **geometry).to(wide(x.dtype))


def _planes(x: Tensor) -> Tensor:
    return x.reshape(1, -1, *x.shape[-2:])


def _pooling(image: Pair, counts: Pair, window: Pair, stride: Pair, padding: Pair, *dilation: Pair) -> list[Any]:
    """PyTorch's arguments, the last of which is `ceil_mode`."""
    whole = tuple(map(window_count, image, window, stride, padding, *(dilation or [(1, 1)])))
    return [window, stride, padding, *dilation, whole != tuple(counts)]


def max_pool(x: Tensor, *, size: Pair, window: Pair, stride: Pair, padding: Pair, dilation: Pair) -> tuple[Tensor, ...]:
    shape = (*x.shape[:-2], *size)
    if not x.numel():
        return x.new_zeros(shape), x.new_zeros(shape, dtype=torch.int32)
    settings = _pooling(x.shape[-2:], size, window, stride, padding, dilation)
    y, found = _aten.max_pool2d_with_indices(_planes(x), *settings)
    return y.view(shape), found.view(shape).int()


def max_pool_backward(
    grad: Tensor, found: Tensor, *, size: Pair, window: Pair, stride: Pair, padding: Pair, dilation: Pair
) -> Tensor:
    x = grad.new_empty((*grad.shape[:-2], *size))
    if not x.numel():
        return x
    settings = _pooling(size, grad.shape[-2:], window, stride, padding, dilation)
    dx = _aten.max_pool2d_with_indices_backward(_planes(grad), _planes(x), *settings, _planes(found).long())
    return dx.view(x.shape)


def avg_pool(
    x: Tensor, *, size: Pair, count_include_pad: bool, divisor: int, window: Pair, stride: Pair, padding: Pair
) -> Tensor:
    shape = (*x.shape[:-2], *size)
    if not x.numel():
        return x.new_zeros(shape)
    settings = _pooling(x.shape[-2:], size, window, stride, padding)
    return _aten.avg_pool2d(_planes(x), *settings, count_include_pad, divisor or None).view(shape)


def avg_pool_backward(
    grad: Tensor, *, size: Pair, count_include_pad: bool, divisor: int, window: Pair, stride: Pair, padding: Pair
) -> Tensor:
    x = grad.new_empty((*grad.shape[:-2], *size))
    if not x.numel():
        return x
    settings = _pooling(size, grad.shape[-2:], window, stride, padding)
    dx = _aten.avg_pool2d_backward(_planes(grad), _planes(x), *settings, count_include_pad, divisor or None)
    return dx.view(x.shape)


def channel_sums(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    sums, products = (a.new_zeros(a.shape[1], dtype=torch.float64) for _ in range(2))
    for block in row_blocks(len(a), a.shape[1] * a.shape[2], a.device):
        values = a[block].to(torch.float64, copy=True)
        sums += values.sum((0, 2))
        products += values.mul_(b[block]).sum((0, 2))
    return sums, products


KERNELS = {
    kernel.__name__: kernel
    for kernel in (
        *(conv, conv_transpose, conv_weight_backward),
        *(max_pool, max_pool_backward, avg_pool, avg_pool_backward),
        channel_sums,
    )
}
