"""Records a call that has no rule as an `opaque` op, which PyTorch itself runs."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from cuda_kernels import aten
from mesh.errors import InputError
from planner.frontend.arrays import TracedArray, record
from planner.frontend.pytorch.program import Call, operator_named
from planner.frontend.pytorch.views import family
from strategy.graph import Shape

_TERM = r"(\.\.\.)?[A-Za-z]*"
_RULE = re.compile(rf"{_TERM}(,{_TERM})*->{_TERM}(,{_TERM})*")
_SPLIT = 0x430  # Cyrillic small letters, which no rule of a user has
_WHOLE = 0x4E00  # a long run of letters without case
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_ALONG_DIM = {"argsort", "cummax", "cummin", "cumprod", "kthvalue", "logcumsumexp", "median", "mode", "nanmedian"}
_ALONG_DIM |= {"prod", "scatter", "scatter_add", "scatter_reduce", "sort", "topk"}
_BY_SAMPLE = ("avg_pool3d", "conv3d", "conv_transpose3d", "convolution", "max_pool3d")


class Rules:
    """The user's rules by operator. `trusted` says that the model is the user's own code and not a file."""

    def __init__(self, rules: Mapping[str, str] | None = None, trusted: bool = False) -> None:
        self.trusted = trusted
        self._rules: dict[str, str] = {}
        if not isinstance(rules, Mapping | None):
            raise InputError(f"rules must be a dict such as {{'cummax': '...N->...N'}}, not {rules!r}.")
        for operator, rule in (rules or {}).items():
            name = str(operator).replace("::", ".").removeprefix("aten.")
            if not any(_exists(one) for one in (name, f"aten.{name}")):
                raise InputError(f"rules names {operator!r}, which is no operator. Use the name in the plan's notes.")
            if not isinstance(rule, str) or not _RULE.fullmatch(rule.replace(" ", "")):
                raise InputError(f"The rule {rule!r} for {name} must be written as for einsum, such as '...N->...N'.")
            self._rules[name] = rule.replace(" ", "")

    def of(self, target: str) -> str | None:
        return self._rules.get(target.removeprefix("aten."), self._rules.get(family(target)))


def _exists(name: str) -> bool:
    namespace, _, rest = name.partition(".")
    return bool(operator_named(name) or (rest.isidentifier() and hasattr(getattr(torch.ops, namespace), rest)))


def opaque_call(call: Call, args: Sequence[Any], kwargs: Mapping[str, Any], rule: str | None, trusted: bool) -> Any:
    """One op for each result. Those that nothing reads are dropped with the rest of the dead code."""
    if trusted and not call.target.startswith("aten."):
        aten.trust(call.target)
    arrays: list[TracedArray] = []
    arguments = json.dumps([_encoded(list(args), arrays), {key: _encoded(one, arrays) for key, one in kwargs.items()}])
    function = aten.bound(call.target, arguments)
    with FakeTensorMode():
        results = function(*(torch.empty(x.shape, dtype=aten.torch_dtype(x.dtype), device="cpu") for x in arrays))
    shapes, recorded = [x.shape for x in arrays], []
    for place, result in enumerate(results):
        shape = tuple(result.shape)
        own = rule or _evident_rule(call.target, args, kwargs, shapes, shape)
        subscripts = _unsplit(shapes, shape) if own is None else _spelled_out(call.target, own, place, shapes, shape)
        settings: dict[str, Any] = {
            "operator": call.target,
            "arguments": arguments,
            "result": place,
            "subscripts": subscripts,
        }
        dtype = aten.numpy_dtype(result.dtype)
        recorded.append(record("opaque", arrays, shape, dtype, **settings) if result.numel() else None)
    return recorded if isinstance(call.result, list) else recorded[0]


def _encoded(argument: Any, arrays: list[TracedArray]) -> Any:
    if type(argument) is TracedArray:
        arrays.append(argument)
        return {"tensor": len(arrays) - 1}
    if isinstance(argument, list):
        return [_encoded(one, arrays) for one in argument]
    if isinstance(argument, torch.dtype):
        return {"dtype": aten.numpy_dtype(argument).name}
    if argument is None or isinstance(argument, bool | int | float | str):
        return argument
    raise InputError(f"an operator without a rule cannot take a {type(argument).__name__}. Write it with other ones.")


def _evident_rule(
    target: str, args: Sequence[Any], kwargs: Mapping[str, Any], shapes: Sequence[Shape], result: Shape
) -> str | None:
    """For operators that work on each element, on each line along `dim`, or on each sample of a batch."""
    operator, name, rank = operator_named(target), family(target), len(shapes[0])
    given = dict(zip((one.name for one in operator._schema.arguments), args, strict=False)) | dict(kwargs)
    if torch.Tag.pointwise in operator.tags:
        return ",".join(["..."] * len(shapes)) + "->..."
    if name in RECURRENT and "batch_first" in given:
        letters = {
            "input": "bSI" if given["batch_first"] else "SbI",
            "output": "bSO" if given["batch_first"] else "SbO",
        }
        states, whole = ["LbH", "LbC"][: 1 + (name == "lstm")], map(chr, count(_WHOLE))
        weights = ["".join(next(whole) for _ in shape) for shape in shapes[1 + len(states) :]]
        return ",".join([letters["input"], *states, *weights]) + "->" + ",".join([letters["output"], *states])
    if name in _BY_SAMPLE and rank == 5:
        whole = map(chr, count(_WHOLE))
        first, *rest, last = ("".join(next(whole) for _ in shape) for shape in (*shapes, result))
        return ",".join([f"b{first[1:]}", *rest]) + f"->b{last[1:]}"
    dim = given.get("dim", -1 if name in ("sort", "argsort") else None)
    if name not in _ALONG_DIM or type(dim) is not int or not rank or any(len(shape) != rank for shape in shapes):
        return None
    shared = [axis != dim % rank and all(one[axis] == shapes[0][axis] for one in shapes) for axis in range(rank)]
    whole = map(chr, count(_WHOLE))
    terms = [[chr(_SPLIT + axis) if shared[axis] else next(whole) for axis in range(rank)] for _ in (*shapes, result)]
    if len(result) < rank:
        del terms[-1][dim]
    return ",".join(map("".join, terms[:-1])) + "->" + "".join(terms[-1])


def _unsplit(shapes: Sequence[Shape], result: Shape) -> str:
    """The leading axes that the first operand and the result share keep their factors, so that they stay known."""
    letters = map(chr, count(_WHOLE))
    terms = [[next(letters) for _ in shape] for shape in (*shapes, result)]
    for axis, (size, own) in enumerate(zip(shapes[0][:-1] or shapes[0], result, strict=False)):
        if size != own:
            break
        terms[-1][axis] = terms[0][axis]
    return ",".join(map("".join, terms[:-1])) + "->" + "".join(terms[-1])


def _spelled_out(target: str, rule: str, place: int, shapes: Sequence[Shape], result: Shape) -> str:
    """The rule for one result, without ellipses. One term after the arrow serves for all results."""
    operands, results = (side.split(",") for side in rule.split("->"))
    terms, all_shapes = [*operands, results[min(place, len(results) - 1)]], [*shapes, result]
    misfit = InputError(f"the rule {rule!r} does not fit {target}, which takes {list(shapes)} and gives {result}.")
    if len(terms) != len(all_shapes):
        raise misfit
    sizes: dict[str, int] = {}
    for index, (term, shape) in enumerate(zip(terms, all_shapes, strict=True)):
        hidden = range(len(shape) - len(term) + 3)
        terms[index] = term = term.replace("...", "".join(chr(_SPLIT + axis) for axis in reversed(hidden)))
        if len(term) != len(shape) or len(set(term)) != len(term):
            raise misfit
        if any(size != 1 and sizes.setdefault(one, size) != size for one, size in zip(term, shape, strict=True)):
            raise misfit
    if any(one.islower() and one not in "".join(terms[:-1]) for one in terms[-1]):
        raise InputError(f"the rule {rule!r} splits an axis of the result that no operand has. Give it a capital.")
    return ",".join(terms[:-1]) + "->" + terms[-1]
