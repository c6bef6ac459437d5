"""What a call of the parallel module returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


class Outputs(dict[str, Tensor]):
    """The outputs by name, as items and as attributes."""

    def __getattr__(self, name: str) -> Tensor:
        if name not in self:
            raise AttributeError(f"The plan keeps the outputs {list(self)}, not {name!r}. Trace with outputs={name!r}.")
        return self[name]


class Loss(Tensor):  # type: ignore[misc]
    """The loss, which also gives each output by name. A plan does not say which of those forms the module returned."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def of(outputs: Mapping[str, Tensor]) -> Loss:
        loss: Loss = outputs["loss"].as_subclass(Loss)
        loss._outputs = Outputs(outputs)
        return loss

    def __getattr__(self, name: str) -> Tensor:
        return getattr(vars(self).get("_outputs"), name)

    def __getitem__(self, key: Any) -> Tensor:
        """By name, or by position as in the results of `transformers`."""
        if isinstance(key, int):
            return list(self._outputs.values())[key]
        return self._outputs[key] if isinstance(key, str) else super().__getitem__(key)

    def __format__(self, spec: str) -> str:
        return format(self._outputs["loss"], spec)


class WithGradients(torch.autograd.Function):  # type: ignore[misc]
    """Ties a loss to gradients that are already known: passes over micro-batches interleave, so none can wait."""

    @staticmethod
    def forward(context: Any, loss: Tensor, gradients: Sequence[Tensor], *parameters: Tensor) -> Tensor:
        context.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Any, ...]:
        if context.gradients is None:
            raise RuntimeError("This loss has handed over its gradients already. Call the model again for new ones.")
        gradients, context.gradients = context.gradients, None
        if shards := [gradient.to_local() for gradient in gradients if gradient is not None]:
            torch._foreach_mul_(shards, scale)
        return None, None, *gradients
