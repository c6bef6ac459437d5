"""Configs of very small decoders."""


def small_config(family, **changes):
    if family == "gpt2":
        sizes = {"n_layer": 2, "n_embd": 24, "n_head": 3, "n_positions": 16}
    else:
        sizes = {
            "num_hidden_layers": 2,
            "hidden_size": 48,
            "intermediate_size": 20,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": 64,
        }
    return {"model_type": family, "vocab_size": 37, **sizes, **changes}
