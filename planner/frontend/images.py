"""The layers of `planner.nn` that take channels first, with PyTorch's conventions."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from mesh.checks import real_number, whole_number
from mesh.errors import InputError
from planner.frontend.dtypes import floating, promoted
from planner.frontend.fused import Array, apply, misfit, scope
from strategy.graph import DType, Shape, is_float, widened
from strategy.ops.windows import window_count

MAX_PLANE = 2**30  # the elements of one channel of one image, and any window's reach: kernels count them in 32 bits

Lengths = int | Sequence[int]


def _pair(function: str, name: str, value: Lengths, axes: int, least: int) -> Shape:
    """One number for each axis of an image. A sequence is an image one element wide."""
    values = list(value) if isinstance(value, tuple | list) else [value]
    if len(values) not in (1, axes):
        raise InputError(f"nn.{function} takes one {name}, or one for each of its {axes} axes, not {value!r}.")
    given = [whole_number(one, f"The {name} of nn.{function}", least, MAX_PLANE) for one in values]
    return (given[0], given[-1] if axes == 2 else least)


def _as_image(shape: Shape) -> Shape:
    return (*shape[2:], 1)[:2]


def _checked_size(function: str, x: Array, size: Shape, padding: Shape) -> Shape:
    if min(size) < 1:
        raise InputError(
            f"nn.{function} would turn the lengths {list(x.shape[2:])} into {list(size[: len(x.shape) - 2])}. "
            "Use a larger input, or change the window or the padding."
        )
    if (
        max(prod(n + 2 * p for n, p in zip(one, padding, strict=True)) for one in (size, _as_image(x.shape)))
        > MAX_PLANE
    ):
        raise InputError(f"nn.{function} takes up to {MAX_PLANE:,} elements in a padded channel. Use a smaller input.")
    return size


def _geometry(function: str, axes: int, stride: Lengths, padding: Lengths, dilation: Lengths) -> dict[str, Shape]:
    given = {"stride": stride, "padding": padding, "dilation": dilation}
    return {name: _pair(function, name, value, axes, int(name != "padding")) for name, value in given.items()}


def _convolved(op: str, x: Array, weight: Array, bias: Array, groups: int, size: Shape, **geometry: Shape) -> Array:
    images = x.reshape(len(x), groups, x.shape[1] // groups, *_as_image(x.shape))
    filters = weight.reshape(groups, len(weight) // groups, weight.shape[1], *_as_image(weight.shape))
    made, axes = filters.shape[1 if op == "conv" else 2], len(x.shape) - 2
    if bias is not None and bias.shape != (groups * made,):
        raise misfit(op, f"a bias of shape {[groups * made]}", bias)
    shape = (len(x), groups, made, *_checked_size(op, x, size, geometry["padding"]))
    y = apply(op, [images, filters], shape, floating(promoted(x, weight)), **geometry)
    y = y.reshape(len(x), groups * made, *size[:axes])
    return y if bias is None else y + bias.reshape(-1, *[1] * axes)


def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Lengths = 1,
    padding: Lengths | str = 0,
    dilation: Lengths = 1,
    groups: int = 1,
) -> Array:
    """x[b, in, h(, w)], weight[out, in / groups, i(, j)], bias[out]. `padding` may also be "valid" or "same"."""
    groups, axes = whole_number(groups, "The groups of nn.conv", 1), len(x.shape) - 2
    fits = axes in (1, 2) and len(weight.shape) == len(x.shape)
    if not fits or len(weight) % groups or x.shape[1] != weight.shape[1] * groups:
        raise misfit("conv", f"x[b, in, h(, w)] and weight[out, in / groups, i(, j)] for {groups} groups", x, weight)
    geometry = _geometry("conv", axes, stride, 0 if padding in ("valid", "same") else padding, dilation)  # type: ignore[arg-type]
    window = _as_image(weight.shape)
    if padding == "same":
        if geometry["stride"] != (1, 1):
            raise InputError(f"nn.conv takes padding='same' only with a stride of 1, not {stride!r}.")
        reaches = [step * (length - 1) for step, length in zip(geometry["dilation"], window, strict=True)]
        geometry["padding"] = tuple(reach // 2 for reach in reaches)
        if any(reach % 2 for reach in reaches):
            x = np.pad(x, [(0, 0), (0, 0), *((0, reach % 2) for reach in reaches[:axes])])
    size = tuple(map(window_count, _as_image(x.shape), window, *geometry.values()))
    return _convolved("conv", x, weight, bias, groups, size, **geometry)


def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Lengths = 1,
    padding: Lengths = 0,
    output_padding: Lengths = 0,
    dilation: Lengths = 1,
    groups: int = 1,
) -> Array:
    """x[b, in, h(, w)], weight[in, out / groups, i(, j)], bias[out]."""
    name = "conv_transpose"
    groups, axes = whole_number(groups, f"The groups of nn.{name}", 1), len(x.shape) - 2
    if axes not in (1, 2) or len(weight.shape) != len(x.shape) or len(weight) % groups or x.shape[1] != len(weight):
        raise misfit(name, f"x[b, in, h(, w)] and weight[in, out / groups, i(, j)] for {groups} groups", x, weight)
    geometry = _geometry(name, axes, stride, padding, dilation)
    extra, size = _pair(name, "output_padding", output_padding, axes, 0), []
    for length, window, more, step, margin, spacing in zip(
        _as_image(x.shape), _as_image(weight.shape), extra, *geometry.values(), strict=True
    ):
        if more >= max(step, spacing):
            raise InputError(f"The output_padding of nn.{name} must be below its stride or its dilation, not {more}.")
        size.append((length - 1) * step - 2 * margin + spacing * (window - 1) + more + 1)
    return _convolved(name, x, weight, bias, groups, tuple(size), **geometry)


def _pool(
    op: str,
    x: Array,
    kernel_size: Lengths,
    stride: Lengths | None,
    padding: Lengths,
    dilation: Lengths,
    ceil_mode: bool,
    **settings: Any,
) -> Array:
    axes = len(x.shape) - 2
    if axes not in (1, 2) or not is_float(x.dtype):
        raise misfit(op, "floats x[b, c, h(, w)]", x)
    window = _pair(op, "kernel_size", kernel_size, axes, 1)
    geometry = _geometry(op, axes, kernel_size if stride in (None, (), []) else stride, padding, dilation)
    if any(2 * margin > length for margin, length in zip(geometry["padding"], window, strict=True)):
        raise InputError(
            f"The padding of nn.{op} must be at most half of kernel_size={kernel_size!r}, not {padding!r}."
        )
    size = tuple(map(window_count, _as_image(x.shape), window, *geometry.values(), [ceil_mode] * 2))
    shape = (*x.shape[:2], *_checked_size(op, x, size, geometry["padding"]))
    if op == "avg_pool":
        del geometry["dilation"]
    images = x.reshape(*x.shape[:2], *_as_image(x.shape))
    return apply(op, [images], shape, x.dtype, window=window, **geometry, **settings).reshape(shape[: 2 + axes])


def max_pool(
    x: Array,
    kernel_size: Lengths,
    stride: Lengths | None = None,
    padding: Lengths = 0,
    dilation: Lengths = 1,
    ceil_mode: bool = False,
) -> Array:
    """x[b, c, h(, w)]. The stride is by default the window's size."""
    return _pool("max_pool", x, kernel_size, stride, padding, dilation, ceil_mode)


def avg_pool(
    x: Array,
    kernel_size: Lengths,
    stride: Lengths | None = None,
    padding: Lengths = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """x[b, c, h(, w)]. The stride is by default the window's size."""
    divisor = 0 if divisor_override is None else whole_number(divisor_override, "divisor_override", 1, MAX_PLANE)
    settings = {"count_include_pad": bool(count_include_pad), "divisor": divisor}
    return _pool("avg_pool", x, kernel_size, stride, padding, 1, ceil_mode, **settings)


def _affine(function: str, x: Array, weight: Array, bias: Array, *more: Array) -> tuple[list[Array], DType]:
    """The weight and any bias, and the result's type, which is that of x even where they are wider."""
    if len(x.shape) < 2 or any(one is not None and one.shape != x.shape[1:2] for one in (weight, bias, *more)):
        raise misfit(function, "x[b, c, ...] and parameters of shape [c]", x, weight, bias, *more)
    dtype = floating(x.dtype)
    return [np.ones(x.shape[1], dtype) if weight is None else weight, *([] if bias is None else [bias])], dtype


def group_norm(
    x: Array, groups: int, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
) -> Array:
    """x[b, c, ...], weight[c], bias[c]. Each group of each sample has its own mean and variance."""
    affine, dtype = _affine("group_norm", x, weight, bias)
    groups = whole_number(groups, "The groups of nn.group_norm", 1)
    if x.shape[1] % groups:
        raise misfit("group_norm", f"channels that {groups} groups divide", x)
    grouped = x.reshape(len(x), groups, x.shape[1] // groups, -1)
    operands = [grouped, *(one.reshape(groups, -1) for one in affine)]
    return apply("group_norm", operands, grouped.shape, dtype, eps=real_number(eps, "eps", 0, 1e30)).reshape(x.shape)


def batch_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    *,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[Array, Array, Array]:
    """x[b, c, ...] and four arrays [c] -> the output, and the new running mean and variance.

    Training uses the statistics of the whole batch, however a plan splits it. Any of the four may be None, except
    the running statistics outside training.
    """
    running = [running_mean, running_var]
    affine, dtype = _affine("batch_norm", x, weight, bias, *running)
    channels = x.reshape(*x.shape[:2], -1)
    if training:
        if prod(x.shape) == x.shape[1]:
            raise misfit("batch_norm", "more than one value for each channel in training", x)
        with scope("batch_norm"):
            statistics = apply("moments", [channels], (2, x.shape[1]), widened(dtype))
        share = real_number(momentum, "The momentum of nn.batch_norm", 0, 1)
        running = [
            None if old is None else (old * (1 - share) + statistics[row] * share).astype(old.dtype)
            for row, old in enumerate(running)
        ]
    elif running_mean is None or running_var is None:
        raise InputError("nn.batch_norm needs running_mean and running_var, unless training=True.")
    else:
        statistics = np.stack([running_mean, running_var])
    settings = {"training": bool(training), "eps": real_number(eps, "eps", 0, 1e30)}
    y = apply("batch_norm", [channels, statistics, *affine], channels.shape, dtype, **settings)
    return y.reshape(x.shape), running[0], running[1]
