import pytest

from mesh.errors import InputError
from planner.frontend.huggingface.config import Dropout, read_config
from support.decoders import small_config

LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 4, "high_freq_factor": 4}
REFUSED = [
    ("bert", {}, "model_type is 'bert'.*gpt2, llama"),
    (None, {}, "model_type is null"),
    (["llama"], {}, "model_type is"),
    ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
    ("llama", {"architectures": 3}, "architectures is 3"),
    ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
    ("llama", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
    ("llama", {"is_causal": False}, "is_causal"),
    ("llama", {"rope_interleaved": True}, "rope_interleaved"),
    ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling.type is 'dynamic'"),
    ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "rope_parameters.rope_type is 'longrope'"),
    ("llama", {"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
    ("llama", {"rope_scaling": {"type": "linear", "factor": 0}}, "rope_scaling.factor must be"),
    ("llama", {"rope_scaling": {"factor": 2}}, "rope_scaling.factor"),
    ("llama", {"rope_scaling": "linear"}, "rope_scaling must be a JSON object"),
    ("llama", {"rope_scaling": LLAMA3}, "high_freq_factor is 4"),
    ("llama", {"rope_scaling": LLAMA3, "rope_parameters": {"rope_theta": 10}}, "disagree"),
    ("llama", {"rope_parameters": {"full_attention": {"rope_theta": 10}}}, "rope_parameters.full_attention"),
    ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
    ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "rope_parameters.partial_rotary_factor"),
    ("llama", {"rope_theta": float("nan")}, "^rope_theta must be"),
    ("llama", {"original_max_position_embeddings": 0}, "^original_max_position_embeddings must be"),
    ("llama", {"sliding_window": 4}, "sliding_window"),
    ("llama", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
    ("llama", {"num_local_experts": 8}, "num_local_experts"),
    ("llama", {"per_layer_config": {"0": {"intermediate_size": 8}}}, "per_layer_config"),
    ("llama", {"tie_word_embedings": True}, "Did you mean 'tie_word_embeddings'"),
    ("llama", {"hidden_act": "xielu"}, "hidden_act is 'xielu'"),
    ("llama", {"hidden_size": "48"}, "hidden_size must be a whole number"),
    ("llama", {"hidden_size": 48.5}, "hidden_size must be a whole number"),
    ("llama", {"hidden_size": None}, "hidden_size is null"),
    ("llama", {"hidden_size": 50}, "hidden_size is 50, which is not a multiple of num_attention_heads, 4"),
    ("llama", {"num_key_value_heads": 3}, "not a multiple of num_key_value_heads, 3"),
    ("llama", {"num_attention_heads": 0}, "num_attention_heads must be"),
    ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers must be.*4,096"),
    ("llama", {"num_hidden_layers": True}, "num_hidden_layers must be"),
    ("llama", {"vocab_size": -1}, "vocab_size must be"),
    ("llama", {"head_dim": 7}, "head_dim is 7"),
    ("llama", {"pad_token_id": 37}, "pad_token_id must be"),
    ("llama", {"mlp_bias": "false"}, "mlp_bias must be true or false"),
    ("llama", {"attention_dropout": 1}, "attention_dropout must be"),
    ("mistral", {"attention_bias": True}, "attention_bias"),
    ("mistral", {"sliding_window": 0}, "sliding_window must be"),
    ("qwen2", {"layer_types": ["full_attention"]}, "each of the 2 layers"),
    ("qwen2", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
    ("qwen3", {"layer_types": ["sliding_attention"] * 2}, "switched off"),
    ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ("gpt2", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
    ("gpt2", {"n_head": 5}, "n_embd is 24, which is not a multiple of n_head, 5"),
    ("gpt2", {"tie_word_embeddings": None}, "tie_word_embeddings is null"),
]
HARMLESS = {
    "_name_or_path": "somewhere",
    "_attn_implementation_autoset": True,
    "attn_logit_softcapping": None,
    "auto_map": {},
    "bos_token_id": 1,
    "eos_token_id": [2, 3],
    "gradient_checkpointing": True,
    "id2label": {"0": "LABEL_0"},
    "is_llama_config": True,
    "n_ctx": 1024,
    "output_hidden_states": True,
    "pretraining_tp": 2,
    "rope_interleaved": False,
    "rope_scaling": None,
    "sliding_window": None,
    "summary_first_dropout": 0.1,
    "temperature": 0.7,
    "torch_dtype": "float16",
    "trained_by": "someone",
    "transformers_version": "4.42.3",
    "use_cache": True,
    "use_mrope": False,
}


@pytest.mark.parametrize(("family", "changes", "message"), REFUSED, ids=str)
def test_what_would_give_another_result_is_refused_by_name(family, changes, message):
    with pytest.raises(InputError, match=message):
        read_config(small_config(family, **changes))


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2", "qwen3"])
def test_harmless_keys_change_nothing(family):
    assert read_config(small_config(family, **HARMLESS)) == read_config(small_config(family))


def test_null_is_not_the_same_as_absent():
    absent = read_config({"model_type": "mistral"})
    null = read_config({"model_type": "mistral", "sliding_window": None, "num_key_value_heads": None})
    assert (absent.layers[0].window, absent.kv_heads) == (4096, 8)
    assert (null.layers[0].window, null.kv_heads) == (None, 32)


def test_dropout_rates():
    gpt2 = read_config(small_config("gpt2", embd_pdrop=0.2, attn_pdrop=0.3))
    assert gpt2.dropout == Dropout(embedding=0.2, attention=0.3, residual=0.1)
    assert read_config(small_config("qwen2", attention_dropout=0.4)).dropout == Dropout(attention=0.4)
