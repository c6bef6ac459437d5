"""Tiny PyTorch models with a batch each, and their comparison with the graphs traced from them."""

import numpy as np
import torch
import transformers
from torch import nn
from torch.nn import functional

from planner.runtime.trainer import Trainer
from strategy.unsharded import unsharded_plan
from support.running import assert_close

VOCABULARY = 23
_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.3}
_ENCODER = {**_COMMON, "hidden_size": 12, "intermediate_size": 10, "num_hidden_layers": 1, "num_attention_heads": 6}
_DECODER = {**_ENCODER, "num_key_value_heads": 3, "head_dim": 4}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_GPT2 = {**_COMMON, "n_embd": 12, "n_layer": 1, "n_head": 3, "n_positions": 16}
_T5 = {"vocab_size": VOCABULARY, "d_model": 12, "d_kv": 4, "d_ff": 10, "num_layers": 2, "num_heads": 3}
_WHISPER = {**_COMMON, "d_model": 12, "num_mel_bins": 5, "max_source_positions": 9, "max_target_positions": 16}
for _side in ("encoder", "decoder"):
    _WHISPER |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 3, f"{_side}_ffn_dim": 10}
_STARTS = {"pad_token_id": 0, "decoder_start_token_id": 1}

# For each model, its class in transformers and its config.
TRANSFORMERS = {
    "gpt2": ("GPT2LMHeadModel", {**_GPT2, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
    "llama": ("LlamaForCausalLM", _DECODER),
    "qwen3": ("Qwen3ForCausalLM", {**_DECODER, "tie_word_embeddings": True}),
    "gemma2": ("Gemma2ForCausalLM", {**_DECODER, "num_hidden_layers": 2, "sliding_window": 3}),
    "mixtral": ("MixtralForCausalLM", {**_DECODER, "num_local_experts": 4, "experts_implementation": "eager"}),
    "bert": ("BertForMaskedLM", {**_ENCODER, **_NO_DROPOUT, "max_position_embeddings": 16}),
    "t5": ("T5ForConditionalGeneration", {**_T5, **_STARTS, "dropout_rate": 0.0}),
    "vit": ("ViTForImageClassification", {**_ENCODER, "image_size": 8, "patch_size": 4, "num_labels": 3}),
    "whisper": ("WhisperForConditionalGeneration", {**_WHISPER, **_STARTS, "init_std": 0.3}),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 4, "hidden_sizes": [8, 12], "depths": [1, 1], "num_labels": 3},
    ),
}


class UNet(nn.Module):
    def __init__(self, widths=(4, 6), groups=2):
        super().__init__()

        def block(before, after):
            layers = [nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(groups, after), nn.SiLU()]
            return nn.Sequential(*layers, nn.Conv2d(after, after, 3, padding=1), nn.ReLU())

        pairs = list(zip(widths[:0:-1], widths[-2::-1], strict=True))
        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 2, stride=2) for wide, narrow in pairs)
        self.up = nn.ModuleList(block(2 * narrow, narrow) for _, narrow in pairs)
        self.head = nn.Conv2d(widths[0], 3, 1)

    def forward(self, pixel_values, labels):
        skips = [self.down[0](pixel_values)]
        for block in self.down[1:]:
            skips.append(block(functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([skips.pop(), grow(x)], 1))
        return functional.cross_entropy(self.head(x), labels)


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(5, 9), nn.ReLU(inplace=True), nn.Linear(9, 3))

    def forward(self, x, labels):
        return functional.cross_entropy(self.layers(x), labels)


MODELS = ("mlp", *TRANSFORMERS, "unet")


def torch_model(name, **changes):
    """In training mode, without dropout, with the same weights each time."""
    torch.manual_seed(0)
    if name not in TRANSFORMERS:
        return {"mlp": MLP, "unet": UNet}[name]()
    kind, settings = TRANSFORMERS[name]
    model_class = getattr(transformers, kind)
    return model_class(model_class.config_class(**settings | changes)).train()


def torch_batch(name, rows=5, length=7, padded=True):
    """Text is padded on the right in one row and on the left in another."""
    generator = torch.Generator().manual_seed(1)

    def integers(limit, *shape):
        return torch.randint(limit, (rows, *shape), generator=generator)

    def normal(*shape):
        return torch.randn(rows, *shape, generator=generator)

    if name == "mlp":
        return {"x": normal(5), "labels": integers(3)}
    if name in ("vit", "resnet", "unet"):
        side = 16 if name == "resnet" else 8
        return {"pixel_values": normal(3, side, side), "labels": integers(3, *(side, side) * (name == "unet"))}
    labels = integers(VOCABULARY, length)
    labels[0, 2:3] = -100
    if name == "whisper":
        return {"input_features": normal(5, 18), "labels": labels}
    batch = {"input_ids": integers(VOCABULARY, length), "labels": labels}
    if padded:
        mask = batch["attention_mask"] = torch.ones_like(labels)
        mask[0, length - length // 3 :] = mask[-1, : length // 3] = 0
    return batch


def torch_results(model, batch):
    """The loss, and the gradient of each parameter that trains, under all its names."""
    model.zero_grad()
    result = model(**batch)
    loss = result if isinstance(result, torch.Tensor) else result["loss"]
    loss.backward()
    named = [(name, one) for name, one in model.named_parameters(remove_duplicate=False) if one.requires_grad]
    gradients = {name: np.zeros(one.shape) if one.grad is None else one.grad.float().numpy() for name, one in named}
    return loss.item(), gradients


def assert_matches_torch(model, batch, graph=None, plan=None, limit=1e-3):
    """The limit allows for gradients that are zero but for rounding, such as that of a bias of the keys."""
    outputs, gradients = Trainer(plan or unsharded_plan(graph), model, device="cpu").outputs_and_gradients(batch)
    loss, expected = torch_results(model, batch)
    assert gradients.keys() == expected.keys()
    assert_close({"loss": outputs["loss"]}, {"loss": np.array(loss)}, limit)
    assert_close(gradients, expected, limit)
