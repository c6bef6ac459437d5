"""The first values of a module's tensors: its own, those in safetensors files, or what its initialisers draw."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cuda_kernels.aten import from_numpy
from mesh.errors import InputError
from planner.frontend.huggingface.files import Folder, Hub
from planner.frontend.huggingface.weights import Checkpoint
from planner.frontend.pytorch.buffers import buffer_value, on_meta
from planner.runtime.movement import slices
from strategy.layout import Box

Weights = str | os.PathLike[str]


def tensors_of_module(module: torch.nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers, under all their names."""
    return dict((*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)))


def table_of(module: torch.nn.Module, name: str) -> tuple[dict[str, Any], str]:
    """The dict in which a submodule keeps that tensor, and its key."""
    path, _, leaf = name.rpartition(".")
    owner = module.get_submodule(path)
    return owner._parameters if leaf in owner._parameters else owner._buffers, leaf


class InitialValues:
    def __init__(self, module: torch.nn.Module, weights: Weights | None) -> None:
        self._module, self._tensors = module, tensors_of_module(module)
        self._weights, self._checkpoint = weights, None if weights is None else _open(weights)

    def stored_name(self, names: list[str]) -> str | None:
        """Under which name the files hold a tensor. PEFT and the task heads of `transformers` change its path."""
        prefix = f"{getattr(self._module, 'base_model_prefix', '')}."
        plain = [name.removeprefix("base_model.model.").replace(".base_layer.", ".") for name in names]
        guesses = (*names, *plain, *(name.removeprefix(prefix) for name in plain), *(prefix + name for name in plain))
        return next((name for name in guesses if self._checkpoint and name in self._checkpoint), None)

    def read(self, stored_name: str, shape: tuple[int, ...], ranges: Box) -> Tensor:
        """Only that part is read from the file."""
        assert self._checkpoint
        return from_numpy(self._checkpoint.tensor(stored_name, shape)[slices(ranges)])

    def whole(self, name: str) -> Tensor:
        """For a tensor that no file holds."""
        tensor = self._tensors[name]
        if not tensor.is_meta:
            return tensor.detach()
        if self._checkpoint and ".lora_" not in name:
            raise InputError(
                f"The weights in {self._weights} lack {name}. Check that they belong to this model, or give that "
                "tensor values before the call, as by replacing its layer with one that is not on the meta device."
            )
        value = self._initialised(name) if tensor.is_floating_point() else buffer_value(self._module, name)
        if value is None or value.isnan().any():
            raise InputError(
                f"{name} is on the meta device, and no reset_parameters or _init_weights gives it values. "
                "Add such a method to its module, or pass weights= with safetensors files."
            )
        return value

    @cached_property
    def _twin(self) -> torch.nn.Module:
        twin: torch.nn.Module = on_meta(self._module)
        return twin

    def _initialised(self, name: str) -> Tensor:
        """Only this tensor is real while the initialisers of its module and of those around it run."""
        table, leaf = table_of(self._twin, name)
        meta = table[leaf]
        blank = torch.full(meta.shape, torch.nan, dtype=meta.dtype, device="cpu")
        table[leaf] = torch.nn.Parameter(blank) if isinstance(meta, torch.nn.Parameter) else blank
        with torch.no_grad():
            for initialise in _initialisers(self._twin, name.split(".")[:-1]):
                initialise()
        table, leaf = table_of(self._twin, name)
        value, table[leaf] = table[leaf], meta
        return value.detach()


def _initialisers(root: torch.nn.Module, path: list[str]) -> list[Callable[[], object]]:
    """As when the model is built: the layers' own, then those of `transformers`, then PEFT's. Inner ones go first."""
    around = [root.get_submodule(".".join(path[:depth])) for depth in range(len(path), -1, -1)]
    resets = ("reset_parameters", "_reset_parameters")
    found = [getattr(one, name) for one in around for name in resets if hasattr(type(one), name)]
    for depth, one in enumerate(around):
        if model := next((outer for outer in around[depth:] if hasattr(type(outer), "_init_weights")), None):
            found.append(partial(model._init_weights, one))
    for one in (one for one in around if hasattr(type(one), "reset_lora_parameters")):
        found += [partial(one.reset_lora_parameters, adapter, True) for adapter in one.r if adapter in path]
    return found


def _open(weights: Weights) -> Checkpoint:
    if not isinstance(weights, str | os.PathLike):
        raise InputError(f"weights is a safetensors file, a folder or a hub id, not {type(weights).__name__}.")
    path = Path(weights)
    if path.is_file():
        return Checkpoint([path])
    if not path.is_dir() and (path.is_absolute() or path.suffix == ".safetensors" or not isinstance(weights, str)):
        raise InputError(f"There is no file or folder {path}. weights is a safetensors file, a folder or a hub id.")
    files = Folder(path) if path.is_dir() else Hub(str(weights))
    files.find("config.json")  # which fixes the commit on a hub
    if not (checkpoint := Checkpoint.find(files)):
        raise InputError(f"{weights} has no model.safetensors and no index of such files. Name the file itself.")
    return checkpoint
