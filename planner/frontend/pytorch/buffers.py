"""Values for the tensors that a model computes when it is built, and that no checkpoint holds."""

from collections.abc import Callable
from typing import Any

import torch


def buffer_value(root: torch.nn.Module, name: str) -> torch.Tensor | None:
    """On the meta device a buffer has no value, so its module's initialiser is asked for it. None if that fails."""
    path, _, leaf = name.rpartition(".")
    owner = root.get_submodule(path)
    buffer: torch.Tensor = getattr(owner, leaf)
    if not buffer.is_meta:
        return buffer
    for initialise in _initialisers(root, path):
        # An initialiser that skips the buffer, or draws it at random, gives two different results.
        first, second = (_initialised(owner, leaf, initialise, fill) for fill in (0, 1))
        if not first.is_meta and first.shape == buffer.shape and torch.equal(first, second):
            return first.to(buffer.dtype)
    return None


def _initialisers(root: torch.nn.Module, path: str) -> list[Callable[[Any], object]]:
    """`_init_weights` of the enclosing `transformers` models, innermost first, then `reset_parameters`."""
    parts = path.split(".") if path else []
    enclosing = [root.get_submodule(".".join(parts[:depth])) for depth in range(len(parts), -1, -1)]
    found = [getattr(one, "_init_weights") for one in enclosing if hasattr(type(one), "_init_weights")]  # noqa: B009
    return [*found, lambda module: getattr(module, "reset_parameters", lambda: None)()]


def _initialised(owner: torch.nn.Module, leaf: str, initialise: Callable[[Any], object], fill: int) -> torch.Tensor:
    twin = on_meta(owner)
    twin._buffers = {
        name: None if buffer is None else torch.full(buffer.shape, fill, dtype=buffer.dtype, device="cpu")
        for name, buffer in owner._buffers.items()
    }
    with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.manual_seed(fill)
        initialise(twin)
    value: torch.Tensor = getattr(twin, leaf)
    return value


def on_meta(module: Any) -> Any:
    """A copy that an initialiser may change without touching the user's module."""
    twin = object.__new__(type(module))  # `copy` goes through `__getstate__`, which parametrized modules refuse
    vars(twin).update(vars(module))
    twin._parameters = {
        name: None if one is None else torch.nn.Parameter(torch.empty_like(one, device="meta"), one.requires_grad)
        for name, one in module._parameters.items()
    }
    twin._buffers = {
        name: None if one is None else torch.empty_like(one, device="meta") for name, one in module._buffers.items()
    }
    twin._modules = {name: None if one is None else on_meta(one) for name, one in module._modules.items()}
    return twin
