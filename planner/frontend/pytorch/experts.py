"""The routed experts of `transformers`, whose own code takes sizes from values, as one operator during export."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

_TRAITS = ("has_gate", "has_bias", "is_transposed", "down_proj", "_apply_gate")

torch.library.define("meshplan::experts", "(Tensor x, Tensor gates, Tensor ids, Tensor gate_up, Tensor down) -> Tensor")
torch.library.register_fake("meshplan::experts", lambda x, *_: torch.empty_like(x))


def forward_for(module: Any) -> Callable[..., torch.Tensor] | None:
    """What to export in place of the module's `forward`, if it is a stack of experts."""
    if not all(hasattr(module, trait) for trait in _TRAITS) or getattr(module, "has_post_expert_norm", False):
        return None
    return partial(_routed if module.has_gate and not module.has_bias and _is_swiglu(module) else _dense, module)


def _is_swiglu(module: Any) -> bool:
    """Asks the module itself, with values large enough to meet any clamp."""
    width = module.down_proj.shape[1 if module.is_transposed else 2]
    probe = torch.linspace(-100, 100, 4 * width, device="cpu").reshape(-1, 2).T.sin() * torch.tensor([[3.0], [300.0]])
    gate, up = probe.chunk(2, -1)
    try:
        return bool(torch.allclose(module._apply_gate(probe), functional.silu(gate) * up, rtol=1e-4))
    except RuntimeError:  # it reads parameters of its own, which lie elsewhere
        return False


def _matrices(module: Any) -> list[torch.Tensor]:
    """As [experts, out, in]."""
    stacks = [module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj]
    return [stack.mT if module.is_transposed else stack for stack in stacks]


def _routed(module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    return torch.ops.meshplan.experts(hidden_states, top_k_weights, top_k_index, *_matrices(module))


def _dense(module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    """Every expert works on every token, and those that were not chosen get the weight 0."""
    first, second = _matrices(module)
    hidden = torch.einsum("th,efh->tef", hidden_states, first)
    if module.has_bias:
        hidden = hidden + (module.gate_up_proj_bias if module.has_gate else module.up_proj_bias)
    hidden = module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)
    chosen = top_k_index[..., None] == torch.arange(len(first), dtype=torch.int32, device=top_k_index.device)
    weights = (top_k_weights[..., None] * chosen).sum(1).to(hidden.dtype)
    result = torch.einsum("tef,ehf->th", hidden * weights[..., None], second)
    return result + weights @ module.down_proj_bias if module.has_bias else result
