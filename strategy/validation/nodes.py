"""Whether a node's operands and attributes suit its op."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping
from inspect import signature
from math import isfinite
from operator import ge
from typing import Any, NamedTuple

from mesh.errors import InputError, suggest
from strategy.graph import Graph, Node, Shape
from strategy.ops import OPS
from strategy.ops.base import Label
from strategy.ops.elementwise import Elementwise
from strategy.ops.windows import window_count

Test = Callable[[Any], bool]


def _flag(value: Any) -> bool:
    return type(value) is bool


def _integer(value: Any) -> bool:
    return type(value) is int and -(2**63) <= value < 2**63


def _count(value: Any) -> bool:
    return _integer(value) and value >= 0


def _real(value: Any) -> bool:
    return isinstance(value, float) and isfinite(value)


def _rate(value: Any) -> bool:
    return _real(value) and 0 <= value <= 1


def _axes(value: Any) -> bool:
    return type(value) is tuple and all(map(_count, value))


def _pair(least: int) -> Test:
    return lambda value: _axes(value) and len(value) == 2 and least <= min(value) and max(value) < 2**31


def _subscripts(value: Any) -> bool:
    if not isinstance(value, str) or not re.fullmatch(r"\w*,\w*->\w*", value):
        return False
    terms = re.split(",|->", value)
    return all(len(set(term)) == len(term) for term in terms) and 1 not in Counter("".join(terms)).values()


def _pattern(pattern: str) -> Test:
    return lambda value: isinstance(value, str) and re.fullmatch(pattern, value) is not None


def _arguments(value: Any) -> bool:
    try:
        return isinstance(value, str) and list(map(type, json.loads(value))) == [list, dict]
    except (RecursionError, TypeError, ValueError):
        return False


class _Form(NamedTuple):
    operands: range
    attributes: Mapping[str, Test]
    optional: frozenset[str] = frozenset()


_ONE, _TWO = range(1, 2), range(2, 3)
_STEPS = {"stride": _pair(1), "padding": _pair(0)}
_FORMS = {
    "einsum": _Form(_TWO, {"subscripts": _subscripts}),
    **dict.fromkeys(("sum", "max", "min"), _Form(_ONE, {"axes": _axes})),
    "slice": _Form(_ONE, {"axis": _count, "start": _count, "step": _integer}),
    "concatenate": _Form(range(1, 2**16), {"axis": _count}),
    "regroup": _Form(_ONE, {"axis": _count}),
    "embedding": _Form(_TWO, {}),
    "softmax": _Form(_ONE, {}),
    "norm": _Form(range(2, 4), {"center": _flag, "eps": _real}),
    "rotary": _Form(range(3, 4), {}),
    "dropout": _Form(_ONE, {"rate": _rate}),
    "attention": _Form(
        range(3, 6),
        {"causal": _flag, "rate": _rate, "scale": _real, "window": _count, "softcap": _real},
        frozenset({"softcap"}),
    ),
    **dict.fromkeys(("conv", "conv_transpose"), _Form(_TWO, {**_STEPS, "dilation": _pair(1)})),
    "max_pool": _Form(_ONE, {**_STEPS, "window": _pair(1), "dilation": _pair(1)}),
    "avg_pool": _Form(_ONE, {**_STEPS, "window": _pair(1), "count_include_pad": _flag, "divisor": _count}),
    "moments": _Form(_ONE, {}),
    "batch_norm": _Form(range(3, 5), {"eps": _real, "training": _flag}),
    "group_norm": _Form(range(2, 4), {"eps": _real}),
    "cross_entropy": _Form(_TWO, {"ignore_index": _integer}),
    **dict.fromkeys(("top_k", "top_values"), _Form(_ONE, {})),
    "experts": _Form(range(6, 7), {}),
    "opaque": _Form(
        range(1, 2**16),
        {
            "operator": _pattern(r"\w+\.\w+\.\w+"),
            "arguments": _arguments,
            "result": _count,
            "subscripts": _pattern(r"[\w,]*->\w*"),
        },
    ),
}


def _form(name: str) -> _Form | None:
    """An op that is not listed is checked against its signature alone."""
    if isinstance(op := OPS[name], Elementwise):
        operands = len(signature(op.formula).parameters) - 1
        return _Form(range(operands, operands + 1), {})
    return _FORMS.get(name)


def check_node(graph: Graph, node: Node) -> None:
    if node.op not in OPS:
        raise InputError(f"{node.name} has the unknown op {node.op!r}. {suggest(node.op, OPS)}")
    if form := _form(node.op):
        if len(node.inputs) not in form.operands:
            raise InputError(f"{node.name} has {len(node.inputs)} operands, which does not suit {node.op}.")
        names = sorted(name for name, _ in node.attributes)
        if names != sorted(form.attributes.keys() - form.optional.difference(names)):
            raise InputError(f"{node.name} has the attributes {names}, but {node.op} takes {sorted(form.attributes)}.")
        for name, value in node.attributes:
            if not form.attributes[name](value):
                raise InputError(f"{node.name} has {name}={value!r}, which {node.op} does not take.")
    try:
        suits = _factors_agree(graph, node) and _lengths_agree(graph, node)
    except (LookupError, TypeError, ValueError):  # a signature takes its operands' ranks on trust
        suits = False
    if not suits:
        shapes = ", ".join(str(graph.shape_of(operand)) for operand in node.inputs)
        raise InputError(
            f"{node.name} cannot make the shape {graph.tensors[node.output].shape} from {shapes}: the dimensions or "
            f"their factors do not suit {node.op} with {dict(node.attributes)}."
        )


def _factors_agree(graph: Graph, node: Node) -> bool:
    output = graph.tensors[node.output].dims
    inputs = [
        [tuple(graph.tensors[tensor].factors[position] for position in dim) for dim in axes]
        for tensor, axes in node.inputs
    ]
    labels = OPS[node.op].signature(dict(node.attributes), [len(dims) for dims in inputs], len(output))
    bound: dict[Label, Shape] = {}
    return all(
        not factors or (label is not None and bound.setdefault(label, factors) == factors)
        for term, dims in zip([*labels.inputs, labels.output], [*inputs, output], strict=True)
        for label, factors in zip(term, dims, strict=True)
    )


def _windows_agree(graph: Graph, node: Node) -> bool:
    settings: dict[str, Any] = {"window": graph.shape_of(node.inputs[-1])[-2:], "dilation": (1, 1)}
    settings.update(node.attributes)
    image, counts = graph.shape_of(node.inputs[0])[-2:], graph.tensors[node.output].shape[-2:]
    geometry = [settings[name] for name in ("window", "stride", "padding", "dilation")]
    if node.op == "conv_transpose":  # its output padding may leave room for more windows
        return all(map(ge, map(window_count, counts, *geometry), image))
    modes = (False,) if node.op == "conv" else (False, True)
    return any(tuple(map(window_count, image, *geometry, (mode, mode))) == counts for mode in modes)


def _lengths_agree(graph: Graph, node: Node) -> bool:
    """Along the axis that a signature leaves unbound."""
    if node.op in ("conv", "conv_transpose", "max_pool", "avg_pool"):
        return _windows_agree(graph, node)
    if node.op == "moments":
        samples, _, positions = graph.shape_of(node.inputs[0])
        return graph.tensors[node.output].shape[0] == 2 and samples * positions > 1
    if node.op == "batch_norm":
        return graph.shape_of(node.inputs[1])[0] == 2
    if node.op not in ("slice", "concatenate", "regroup"):
        return True
    settings: dict[str, Any] = dict(node.attributes)
    made = graph.tensors[node.output].shape[settings["axis"]]
    given = sum(graph.shape_of(operand)[settings["axis"]] for operand in node.inputs)
    if node.op != "slice":
        return bool(made == given)
    first, last = settings["start"], settings["start"] + settings["step"] * (made - 1)
    return bool(settings["step"] and first < given and 0 <= last < given)
