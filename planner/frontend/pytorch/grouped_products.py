"""Finds the routed experts in a file, where `transformers` has written them as a sort and two grouped products."""

from typing import Any

from planner.frontend.pytorch.program import Call, Program, Ref
from planner.frontend.pytorch.views import family

# A name captures an argument, and a tuple is an operator with patterns for its first arguments.
_ORDER = ("getitem", ("sort", "ids"), 1)
_PRODUCTS = "_grouped_mm transformers.grouped_mm_fallback"
_HALVES = ("chunk", (_PRODUCTS, ("index", "x", [("floor_divide", _ORDER)]), "gate_up"), 2, -1)
_ROWS = (_PRODUCTS, ("mul", ("silu", ("getitem", _HALVES, 0)), ("getitem", _HALVES, 1)), "down")
_EXPERTS = ("sum", ("mul", ("view", ("index_copy_", ("empty_like",), 0, _ORDER, _ROWS)), "gates"), [1])


def _fits(pattern: Any, argument: Any, calls: dict[str, Call], found: dict[str, Any]) -> bool:
    if isinstance(pattern, str):
        return bool(found.setdefault(pattern, argument) == argument)
    if isinstance(pattern, list):
        return isinstance(argument, list) and len(argument) == 1 and _fits(pattern[0], argument[0], calls, found)
    if not isinstance(pattern, tuple):
        return bool(pattern == argument)
    call = calls.get(argument.name) if isinstance(argument, Ref) else None
    while call and family(call.target) == "to":
        call = calls.get(call.args[0].name)
    if call is None or family(call.target) not in pattern[0].split() or len(call.args) < len(pattern) - 1:
        return False
    found[pattern[0]] = call
    return all(_fits(one, given, calls, found) for one, given in zip(pattern[1:], call.args, strict=False))


def with_fused_experts(program: Program) -> Program:
    calls = {call.name: call for call in program.calls}
    for call in program.calls:
        found: dict[str, Any] = {}
        if _fits(_EXPERTS, Ref(call.name), calls, found) and found["sum"] is call:
            operands = tuple(found[name] for name in ("x", "gates", "ids", "gate_up", "down"))
            calls[call.name] = call._replace(target="meshplan.grouped_experts.default", args=operands, kwargs={})
            del calls[found["index_copy_"].name]  # as it changes memory, it would be kept
    program.calls = list(calls.values())
    return program
