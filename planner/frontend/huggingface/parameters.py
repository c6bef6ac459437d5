"""The names and shapes of a decoder's parameters, as Hugging Face checkpoints hold them."""

from typing import NamedTuple

from planner.frontend.huggingface.config import Config, Layer
from strategy.graph import Shape

Shapes = dict[str, Shape]

HEAD = "lm_head"
POSITION_TABLE = "wpe"
ROUTER, EXPERTS = "gate", "experts"
EXPERT_STACKS = ("gate_proj", "up_proj", "down_proj")  # each holds that matrix of all the experts of a layer


class Names(NamedTuple):
    """A family's modules. Each of `embedding`, `layers` and `final_norm` lies in `body`; the rest lie in a layer."""

    body: str
    embedding: str
    layers: str
    final_norm: str
    attention_norm: str
    attention: str
    mlp_norm: str


_GPT2 = Names("transformer", "wte", "h", "ln_f", "ln_1", "attn", "ln_2")
_LLAMA = Names("model", "embed_tokens", "layers", "norm", "input_layernorm", "self_attn", "post_attention_layernorm")


def names_of(config: Config) -> Names:
    return _GPT2 if config.gpt2 else _LLAMA


def parameter_shapes(config: Config) -> Shapes:
    """In the order of use. A tied head has no entry of its own."""
    names = names_of(config)
    table: Shapes = {"weight": (config.vocabulary, config.width)}
    body = _within(names.embedding, table)
    if not config.rope:
        body |= _within(POSITION_TABLE, {"weight": (config.context, config.width)})
    for index, layer in enumerate(config.layers):
        body |= _within(f"{names.layers}.{index}", _layer(config, layer))
    body |= _norm(config, names.final_norm, config.width)
    return _within(names.body, body) | ({} if config.tied else _within(HEAD, table))


def _layer(config: Config, layer: Layer) -> Shapes:
    names = names_of(config)
    return {
        **_norm(config, names.attention_norm, config.width),
        **_within(names.attention, _attention(config)),
        **_norm(config, names.mlp_norm, config.width),
        **_within("mlp", _mlp(config, layer)),
    }


def _attention(config: Config) -> Shapes:
    width, queries, keys = config.width, config.heads * config.head_dim, config.kv_heads * config.head_dim
    if config.gpt2:
        return _conv1d("c_attn", width, 3 * width) | _conv1d("c_proj", width, width)
    shapes: Shapes = {}
    for module, outputs in (("q_proj", queries), ("k_proj", keys), ("v_proj", keys)):
        shapes |= _linear(module, width, outputs, config.qkv_bias)
    if config.qk_norm:
        shapes |= _norm(config, "q_norm", config.head_dim) | _norm(config, "k_norm", config.head_dim)
    return shapes | _linear("o_proj", queries, width, config.output_bias)


def _mlp(config: Config, layer: Layer) -> Shapes:
    inner = layer.mlp_width
    if config.routing and layer.routed:
        count = config.routing.experts
        shapes = (count, inner, config.width), (count, inner, config.width), (count, config.width, inner)
        stacks: Shapes = dict(zip(EXPERT_STACKS, shapes, strict=True))
        return _linear(ROUTER, config.width, count, bias=False) | _within(EXPERTS, stacks)
    if config.gpt2:
        return _conv1d("c_fc", config.width, inner) | _conv1d("c_proj", inner, config.width)
    return {
        **_linear("gate_proj", config.width, inner, config.mlp_bias),
        **_linear("up_proj", config.width, inner, config.mlp_bias),
        **_linear("down_proj", inner, config.width, config.mlp_bias),
    }


def _linear(module: str, inputs: int, outputs: int, bias: bool) -> Shapes:
    return _within(module, {"weight": (outputs, inputs), **({"bias": (outputs,)} if bias else {})})


def _conv1d(module: str, inputs: int, outputs: int) -> Shapes:
    """GPT-2's linear layer, whose weight is stored transposed."""
    return _within(module, {"weight": (inputs, outputs), "bias": (outputs,)})


def _norm(config: Config, module: str, width: int) -> Shapes:
    return _within(module, {"weight": (width,), **({"bias": (width,)} if config.gpt2 else {})})


def _within(module: str, shapes: Shapes) -> Shapes:
    return {f"{module}.{name}": shape for name, shape in shapes.items()}
