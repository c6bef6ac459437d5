"""One decoder for GPT-2 and the descendants of Llama. Parameters have their Hugging Face names and shapes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from planner import nn
from planner.frontend.arrays import traced
from planner.frontend.huggingface.config import Config, Layer, Routing
from planner.frontend.huggingface.parameters import EXPERT_STACKS, EXPERTS, HEAD, POSITION_TABLE, ROUTER, names_of
from planner.frontend.huggingface.rope import Rope

Array: TypeAlias = Any
IGNORED = -100

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": nn.gelu,
    "gelu_tanh": lambda x: nn.gelu(x, approximate=True),
    "quick_gelu": lambda x: nn.silu(1.702 * x) / 1.702,
    "relu": nn.relu,
    "relu2": lambda x: np.square(nn.relu(x)),
    "silu": nn.silu,
}


def decode(config: Config, params: Mapping[str, Array], batch: Mapping[str, Array]) -> dict[str, Array]:
    """The mean loss of a batch, or its logits if it has no labels."""
    tokens = batch["tokens"]
    real = batch["attention_mask"] != 0 if "attention_mask" in batch else None
    # Symbolic, so that the graph stores no table made from them.
    positions = traced(np.arange(tokens.shape[1])) if real is None else np.maximum(real.cumsum(1) - 1, 0)
    tables = _rotary_tables(config.rope, positions) if config.rope else ()
    usage = _Usage()
    logits = _Decoder(config, params, real, tables, usage).logits(tokens, positions)
    if "labels" not in batch:
        return {"logits": logits}
    with nn.scope("loss"):
        labels = batch["labels"] if real is None else np.where(real, batch["labels"], IGNORED)
        loss = nn.cross_entropy(logits, labels, ignore_index=IGNORED)
    if config.routing and usage.layers:
        with nn.scope("load_balancing"):
            loss = loss + config.routing.balance_weight * usage.imbalance(real)
    return {"loss": loss}


def _rotary_tables(rope: Rope, positions: Array) -> tuple[Array, ...]:
    with nn.scope("rotary_emb"):
        angles = positions[..., None].astype(np.float32) * np.array(rope.frequencies, np.float32)
        tables = np.cos(angles), np.sin(angles)
        return tables if rope.magnitude == 1 else tuple(table * rope.magnitude for table in tables)


@dataclass
class _Usage:
    """What the load-balancing loss needs of the routers so far. The sums run along with the layers."""

    layers: int = 0
    counts: Array = None  # [experts]: how often each was chosen
    probabilities: Array = None  # [batch, seq, experts]: kept by token, so that narrow floats lose little

    def add(self, probabilities: Array, ids: Array, real: Array | None) -> None:
        # As int64, these would be one constant with the positions of a sequence that is as long.
        chosen = ids[..., None] == traced(np.arange(probabilities.shape[-1], dtype=np.int32))
        counts = (chosen if real is None else chosen & real[..., None, None]).sum((0, 1, 2))
        self.counts = self.counts + counts if self.layers else counts
        self.probabilities = self.probabilities + probabilities if self.layers else probabilities
        self.layers += 1

    def imbalance(self, real: Array | None) -> Array:
        """The number of experts times the sum, over them, of choices per token times mean probability."""
        batch, seq, experts = self.probabilities.shape
        real = np.broadcast_to(traced(True), (batch, seq)) if real is None else real
        rows = np.maximum(real.sum(), 1) * self.layers
        by_token = (self.probabilities * (self.counts / rows).astype(np.float32)).sum(-1)
        return np.where(real, by_token, 0).sum() * (experts / rows).astype(np.float32)


@dataclass
class _Decoder:
    config: Config
    params: Mapping[str, Array]
    key_mask: Array | None
    rotary_tables: tuple[Array, ...]
    usage: _Usage
    prefix: str = ""

    def logits(self, tokens: Array, positions: Array) -> Array:
        names = names_of(self.config)
        with self.module(names.body):
            with self.module(names.embedding):
                table = self.weight
                x = nn.embedding(table, tokens)
                if self.config.pad_token is not None:
                    x = np.where((tokens == self.config.pad_token)[..., None], nn.stop_gradient(x), x)
            if not self.config.rope:
                with self.module(POSITION_TABLE):
                    x = x + nn.embedding(self.weight, positions)
            x = nn.dropout(x, self.config.dropout.embedding)
            for index, layer in enumerate(self.config.layers):
                with self.module(f"{names.layers}.{index}"):
                    x = x + self.attention(names.attention, self.norm(names.attention_norm, x), layer)
                    x = x + self.mlp("mlp", self.norm(names.mlp_norm, x), layer)
            x = self.norm(names.final_norm, x)
        with self.module(HEAD):
            return nn.linear(x, table if self.config.tied else self.weight)

    def attention(self, name: str, x: Array, layer: Layer) -> Array:
        config, rows = self.config, x.shape[:2]
        with self.module(name):
            if config.gpt2:
                fused = self.linear("c_attn", x).reshape(*rows, 3, -1, config.head_dim)
                q, k, v = (fused[:, :, part] for part in range(3))
            else:
                q, k, v = (self.linear(f"{part}_proj", x).reshape(*rows, -1, config.head_dim) for part in "qkv")
            if config.qk_norm:
                q, k = self.norm("q_norm", q), self.norm("k_norm", k)
            if config.rope:
                q, k = nn.rotary(q, *self.rotary_tables), nn.rotary(k, *self.rotary_tables)
            mixed = nn.attention(
                q,
                k,
                v,
                causal=True,
                window=layer.window,
                key_mask=self.key_mask,
                scale=layer.attention_scale,
                dropout=config.dropout.attention,
            )
            y = self.linear("c_proj" if config.gpt2 else "o_proj", mixed.reshape(*rows, -1))
            return nn.dropout(y, config.dropout.residual)

    def mlp(self, name: str, x: Array, layer: Layer) -> Array:
        activate = _ACTIVATIONS[self.config.activation]
        with self.module(name):
            if self.config.routing and layer.routed:
                y = self.mixture(x, self.config.routing)
            elif self.config.gpt2:
                y = self.linear("c_proj", activate(self.linear("c_fc", x)))
            else:
                gate, up = self.linear("gate_proj", x), self.linear("up_proj", x)
                y = self.linear("down_proj", nn.swiglu(gate, up) if activate is nn.silu else activate(gate) * up)
            return nn.dropout(y, self.config.dropout.residual)

    def mixture(self, x: Array, routing: Routing) -> Array:
        logits = self.linear(ROUTER, x)
        probabilities = nn.softmax(logits)
        scores = logits if routing.normalized else probabilities
        ids, gates = nn.top_k(scores, routing.per_token), nn.top_values(scores, routing.per_token)
        if routing.normalized:
            gates = nn.softmax(gates)
        if routing.balance_weight:
            with nn.scope("load_balancing"):
                self.usage.add(probabilities, ids, self.key_mask)
        with self.module(EXPERTS):
            return nn.experts(x, gates, ids, *(self.params[self.prefix + stack] for stack in EXPERT_STACKS))

    def linear(self, name: str, x: Array) -> Array:
        with self.module(name):
            return nn.linear(x, self.weight.T if self.config.gpt2 else self.weight, self.bias)

    def norm(self, name: str, x: Array) -> Array:
        with self.module(name):
            if self.config.gpt2:
                return nn.layer_norm(x, self.weight, self.bias, eps=self.config.norm_eps)
            return nn.rms_norm(x, self.weight, eps=self.config.norm_eps)

    @contextmanager
    def module(self, name: str) -> Iterator[None]:
        """Inside it, ops are named after the module, and `weight` and `bias` are the module's."""
        outer = self.prefix
        self.prefix += f"{name}."
        with nn.scope(name):
            yield
        self.prefix = outer

    @property
    def weight(self) -> Array:
        return self.params[f"{self.prefix}weight"]

    @property
    def bias(self) -> Array | None:
        return self.params.get(f"{self.prefix}bias")
