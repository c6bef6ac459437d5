"""Configs of well-known models, so that planning them needs no download and no licence agreement."""

from typing import Any


def gpt_config(layers: int, width: int, heads: int, vocabulary: int, context: int) -> dict[str, Any]:
    sizes = {"n_layer": layers, "n_embd": width, "n_head": heads, "vocab_size": vocabulary, "n_positions": context}
    return {"model_type": "gpt2", **sizes, "embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0}


def _rotary(family: str, *sizes: int, eps: float, theta: float, **others: Any) -> dict[str, Any]:
    keys = (
        "num_hidden_layers",
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
        "num_key_value_heads",
        "vocab_size",
        "max_position_embeddings",
    )
    named = dict(zip(keys, sizes, strict=True))
    return {"model_type": family, **named, "rms_norm_eps": eps, "rope_theta": theta, **others}


def llama_config(
    layers: int, width: int, heads: int, vocabulary: int, context: int, kv_heads: int, mlp_width: int, tied: bool
) -> dict[str, Any]:
    sizes = layers, width, mlp_width, heads, kv_heads, vocabulary, context
    return _rotary("llama", *sizes, eps=1e-5, theta=5e5, tie_word_embeddings=tied)


_LLAMA_3_2: dict[str, Any] = {
    "tie_word_embeddings": True,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 32,
        "low_freq_factor": 1,
        "high_freq_factor": 4,
        "original_max_position_embeddings": 8192,
    },
}
_MIXTRAL: dict[str, Any] = {"num_local_experts": 8, "num_experts_per_tok": 2}
_QWEN3_A3B: dict[str, Any] = {
    "head_dim": 128,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}

PRESETS: dict[str, dict[str, Any]] = {
    "gpt2": gpt_config(12, 768, 12, 50_257, 1024),
    "gpt-3-175b": gpt_config(96, 12_288, 96, 51_200, 2048),
    # Layers, width, MLP width, heads, KV heads, vocabulary, context.
    "llama-3-8b": _rotary("llama", 32, 4096, 14_336, 32, 8, 128_256, 8192, eps=1e-5, theta=5e5),
    "llama-3-70b": _rotary("llama", 80, 8192, 28_672, 64, 8, 128_256, 8192, eps=1e-5, theta=5e5),
    "llama-3-405b": _rotary("llama", 126, 16_384, 53_248, 128, 8, 128_256, 8192, eps=1e-5, theta=5e5),
    "llama-3.2-1b": _rotary("llama", 16, 2048, 8192, 32, 8, 128_256, 131_072, eps=1e-5, theta=5e5, **_LLAMA_3_2),
    "mistral-7b": _rotary("mistral", 32, 4096, 14_336, 32, 8, 32_000, 32_768, eps=1e-5, theta=1e4, sliding_window=4096),
    "qwen2.5-7b": _rotary("qwen2", 28, 3584, 18_944, 28, 4, 152_064, 131_072, eps=1e-6, theta=1e6),
    "qwen3-8b": _rotary("qwen3", 36, 4096, 12_288, 32, 8, 151_936, 40_960, eps=1e-6, theta=1e6),
    "mixtral-8x7b": _rotary("mixtral", 32, 4096, 14_336, 32, 8, 32_000, 32_768, eps=1e-5, theta=1e6, **_MIXTRAL),
    "qwen3-30b-a3b": _rotary("qwen3_moe", 48, 2048, 6144, 32, 4, 151_936, 40_960, eps=1e-6, theta=1e6, **_QWEN3_A3B),
    "tiny-moe": _rotary("mixtral", 2, 64, 96, 4, 2, 256, 128, eps=1e-5, theta=1e4, **_MIXTRAL),
    "tiny": _rotary("llama", 2, 64, 192, 4, 2, 256, 128, eps=1e-5, theta=1e4),
}
