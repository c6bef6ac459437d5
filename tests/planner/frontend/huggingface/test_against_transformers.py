"""Losses, gradients and logits in float32, against `transformers` on the same files."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from mesh.errors import InputError
from planner.frontend.models import open_model
from support.decoders import small_config
from support.running import run_unsharded

TOLERANCE = 1e-4
ROWS, LENGTH = 3, 12
FAMILIES = ["gpt2", "llama", "mistral", "qwen2", "qwen3"]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 50.0}
SLIDING_FIRST = ["sliding_attention", "full_attention"]
SETTINGS = [
    *[(family, {}) for family in FAMILIES],
    *[
        ("gpt2", {"activation_function": name})
        for name in ("gelu", "gelu_python", "gelu_fast", "gelu_accurate", "gelu_python_tanh", "quick_gelu", "swish")
    ],
    *[("llama", {"hidden_act": name}) for name in ("gelu_pytorch_tanh", "relu", "relu2")],
    ("gpt2", {"scale_attn_weights": False}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True}),
    ("gpt2", {"n_inner": 10, "tie_word_embeddings": False, "layer_norm_epsilon": 0.1, "pad_token_id": 5}),
    ("gpt2", {"hidden_size": 12, "num_hidden_layers": 1}),
    ("llama", {"attention_bias": True, "tie_word_embeddings": True, "rms_norm_eps": 0.1}),
    ("llama", {"mlp_bias": True, "head_dim": 6, "num_key_value_heads": None, "pretraining_tp": 2}),
    ("llama", {"pad_token_id": 5, "num_key_value_heads": 1}),
    ("llama", {"pad_token_id": -1, "tie_word_embeddings": True}),
    ("llama", {"rope_theta": 30.0, "max_position_embeddings": 4}),
    ("llama", {"rope_theta": 1e6, "rope_parameters": {"rope_type": "default", "rope_theta": 30.0}}),
    ("llama", {"rope_scaling": {"type": "linear", "factor": 3.0}, "rope_theta": 30.0}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    ("llama", {"rope_scaling": {**LLAMA3, "original_max_position_embeddings": 32}, "rope_theta": 50.0}),
    ("llama", {"rope_parameters": {**LLAMA3, "rope_theta": 50.0}}),
    ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0}}),
    ("qwen2", {"rope_parameters": YARN}),
    ("qwen2", {"rope_parameters": YARN, "original_max_position_embeddings": 16}),
    ("qwen2", {"rope_parameters": {**YARN, "beta_fast": 3.0, "beta_slow": 0.5, "truncate": False}}),
    ("qwen2", {"rope_parameters": {**YARN, "mscale": 2.0, "mscale_all_dim": 0.5}}),
    ("qwen2", {"rope_parameters": {**YARN, "attention_factor": 0.7, "factor": None}}),
    ("mistral", {"sliding_window": 3, "head_dim": 4}),
    ("mistral", {"sliding_window": None}),
    ("mistral", {"sliding_window": 3, "head_dim": 4, "layer_types": SLIDING_FIRST}),
    ("qwen2", {"sliding_window": 3, "max_window_layers": 0}),
    ("qwen2", {"sliding_window": 3, "max_window_layers": 1, "use_sliding_window": True, "head_dim": 8}),
    ("qwen3", {"sliding_window": 3, "use_sliding_window": True, "layer_types": SLIDING_FIRST}),
    ("qwen3", {"attention_bias": True, "head_dim": 8, "tie_word_embeddings": True}),
]


def random_reference(folder):
    """A model for the folder's config, saved there. No weight is 0 or 1, so each shows in the loss."""
    torch.manual_seed(0)
    reference = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), attn_implementation="eager")
    for name, parameter in reference.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        torch.nn.init.normal_(parameter, mean=float(is_gain), std=0.25)
    save_model(reference, folder / "model.safetensors")
    return reference.eval()


def random_batch():
    rng = np.random.default_rng(0)
    tokens, labels = rng.integers(37, size=(2, ROWS, LENGTH))
    tokens[0, 1:3] = 5, 36  # the pad tokens of SETTINGS
    labels[rng.random(labels.shape) < 0.2] = -100
    return {"tokens": tokens, "labels": labels}


def logits_of(reference, tokens):
    return reference(torch.from_numpy(tokens), use_cache=False).logits


def assert_same_training_step(model, reference, batch, expected_logits, expected_labels):
    rows, length = batch["tokens"].shape
    graph = model.graph(batch=rows, seq=length, dtype="float32", dropout=False, padded="attention_mask" in batch)
    outputs, gradients = run_unsharded(graph, model.weights(graph), batch)
    # PyTorch's float32 softmax over a real vocabulary would itself put errors of up to 1e-3 into the gradients.
    logits = expected_logits.flatten(0, -2).double()
    loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(expected_labels).ravel())
    loss.backward()
    expected = {name: parameter.grad.numpy() for name, parameter in reference.named_parameters()}
    assert float(outputs["loss"]) == pytest.approx(loss.item(), abs=TOLERANCE)
    assert {name: one.shape for name, one in gradients.items()} == {name: one.shape for name, one in expected.items()}
    errors = {name: np.linalg.norm(gradients[name] - one) / np.linalg.norm(one) for name, one in expected.items()}
    worst = max(errors, key=errors.get)
    print(f"loss error {abs(float(outputs['loss']) - loss.item()):.1e}, gradient error {errors[worst]:.1e} ({worst})")
    assert {name: error for name, error in errors.items() if not error < TOLERANCE} == {}


@pytest.mark.parametrize(("family", "changes"), SETTINGS, ids=str)
def test_loss_and_gradients(folder_with, family, changes):
    folder = folder_with(small_config(family, **changes))
    reference, batch = random_reference(folder), random_batch()
    logits = logits_of(reference, batch["tokens"])
    assert_same_training_step(open_model(folder), reference, batch, logits, batch["labels"])


@pytest.mark.parametrize("family", FAMILIES)
def test_padding_on_either_side_gives_the_step_of_the_bare_rows(folder_with, family):
    folder = folder_with(small_config(family, **({"sliding_window": 3} if family == "mistral" else {})))
    reference, batch = random_reference(folder), random_batch()
    real = np.array([[start <= at < stop for at in range(LENGTH)] for start, stop in ((5, 12), (0, 4), (2, 11))])
    logits = torch.cat(
        [logits_of(reference, row[keep][None])[0] for row, keep in zip(batch["tokens"], real, strict=True)]
    )
    padded = {**batch, "attention_mask": real.astype(np.int64)}
    assert_same_training_step(open_model(folder), reference, padded, logits, batch["labels"][real])


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_holes_in_the_mask_give_the_step_of_the_bare_rows(folder_with, family):
    folder = folder_with(small_config(family))
    reference, batch = random_reference(folder), random_batch()
    real = np.random.default_rng(1).random((ROWS, LENGTH)) < 0.6
    rows = [logits_of(reference, row[keep][None])[0] for row, keep in zip(batch["tokens"], real, strict=True)]
    padded = {**batch, "attention_mask": real.astype(np.int64)}
    assert_same_training_step(open_model(folder), reference, padded, torch.cat(rows), batch["labels"][real])


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_a_forward_only_graph_gives_the_logits_without_dropout(folder_with, family):
    folder = folder_with(small_config(family))
    reference, tokens = random_reference(folder), random_batch()["tokens"]
    model = open_model(folder)
    graph = model.graph(batch=ROWS, seq=LENGTH, dtype="float32", forward_only=True)
    outputs, gradients = run_unsharded(graph, model.weights(graph), {"tokens": tokens})
    assert not gradients
    np.testing.assert_allclose(outputs["logits"], logits_of(reference, tokens).detach(), atol=TOLERANCE)


@pytest.mark.parametrize("family", FAMILIES)
def test_absent_keys_take_the_defaults_of_transformers(folder_with, family):
    bare = open_model(folder_with({"model_type": family})).config
    folder = folder_with({})
    AutoConfig.for_model(family).to_json_file(folder / "config.json", use_diff=False)
    assert open_model(folder).config == bare


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_real_model(name, tmp_path):
    try:
        model = open_model(name)
        assert model.pretrained
    except InputError as error:
        if "fetching it from the Hugging Face hub failed" not in str(error):
            raise
        pytest.skip(str(error))
    text = (
        "A planner splits each tensor of a model over a mesh of devices.<|im_end|> Every plan gives one result.\n" * 4
    )
    (tmp_path / "text.txt").write_text(text, "utf-8")
    batch = model.batches(model.graph(batch=2, seq=32), text=tmp_path / "text.txt")(0)
    assert batch["tokens"].ravel().tolist() == AutoTokenizer.from_pretrained(name)(text).input_ids[:64]
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()
    assert_same_training_step(model, reference, batch, logits_of(reference, batch["tokens"]), batch["labels"])
