"""What `planner.open_model` gives for a `.pt2` file, and for a config that takes `transformers` to build."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike

from cuda_kernels.aten import to_numpy
from mesh.checks import whole_number
from mesh.errors import InputError, suggest
from planner.frontend.arrays import Spec
from planner.frontend.huggingface.files import Files
from planner.frontend.huggingface.model import DEFAULT_SEQUENCE, MAX_BATCH
from planner.frontend.huggingface.rope import MAX_POSITIONS
from planner.frontend.huggingface.text import Batches, tokenize
from planner.frontend.huggingface.weights import Checkpoint
from planner.frontend.pytorch.archive import Archive
from planner.frontend.pytorch.opaque import Rules
from planner.frontend.pytorch.tracing import trace_module, trace_program
from strategy.graph import BFLOAT16, Graph, is_float

MAX_LAYERS = 4096
# For a config that names no architecture, the first of transformers' tables that has its type.
_HEADS = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION")
_ONE_LABEL = re.compile(r"For(Sequence|Image|Audio)Classification")
_REFUSED = {"auto_map": "names code of the model's own, which is never run", "quantization_config": "is not supported"}


class ExportedModel:
    def __init__(self, path: Path) -> None:
        self.name, self._archive = path.stem, Archive(path)

    def graph(
        self,
        *,
        batch: int | None = None,
        seq: int | None = None,
        padded: bool = False,
        dropout: bool = True,
        **job: Any,
    ) -> Graph:
        """The sizes and dtypes are the export's own, unless others are given."""
        if padded or not dropout:
            raise InputError("A .pt2 file has its inputs and its dropout built in. Leave out `padded` and `dropout`.")
        program = self._archive.program
        own = {
            key: Spec(program.metas[one].shape or (), program.metas[one].dtype) for one, key in program.inputs.items()
        }
        shapes = {key: list(spec.shape) for key, spec in own.items()}
        sequences = program.sequences()
        for axis, what, length, keys in ((0, "batch size", batch, list(own)), (1, "sequence length", seq, sequences)):
            sized = [shapes[key] for key in keys if len(shapes[key]) > axis]
            if length is not None and not sized:
                raise InputError(f"No input of {self.name} has a {what}. Leave that out.")
            if length is not None:
                length, first = whole_number(length, f"The {what}", 1, MAX_BATCH), sized[0][axis]
                for shape in (shape for shape in sized if abs(shape[axis] - first) <= axis):
                    shape[axis] += length - first
        inputs = {key: Spec(tuple(shapes[key]), spec.dtype) for key, spec in own.items()}
        try:
            program.guards.check({value: inputs[key].shape for value, key in program.inputs.items()})
        except InputError as error:
            exported = {key: spec.shape for key, spec in own.items()}
            raise InputError(
                f"{self.name} was exported for the shapes {exported}, and {error}. "
                "Ask for those sizes, or export it with dynamic_shapes."
            ) from None
        return trace_program(program, inputs, self.name, Rules(), **job)

    @property
    def pretrained(self) -> bool:
        return True

    def weights(self, graph: Graph, seed: int = 0) -> Mapping[str, Any]:
        """Adapters are left to the trainer."""
        first_names = {index: name for name, index in reversed(list(graph.parameters.items()))}
        own = self._archive.program.parameters
        return {name: self._archive.value(name) for name in first_names.values() if name in own}

    def batches(self, graph: Graph, *, text: str | Path | None = None, seed: int = 0) -> Batches:
        if text is not None:
            raise InputError("A .pt2 file comes without a tokenizer. Leave out the text, or train it from Python.")
        return _random_batches(graph, seed)


class TransformersModel:
    def __init__(self, name: str, values: Mapping[str, Any], files: Files) -> None:
        self.name, self._values, self._files = name, values, files
        for key, reason in _REFUSED.items():
            if values.get(key):
                raise InputError(f"{key} {reason}. Build the model yourself, and give it to planner.trace.")
        self._class = _architecture(values)

    def _config(self, dropout: bool = True) -> Any:
        values = _cleaned(self._values)
        try:
            config = self._class.config_class.from_dict(values)
        except Exception as error:  # the library raises many types
            raise InputError(f"transformers refuses the config of {self.name}: {error}") from error
        for part in () if dropout else (config, *(getattr(config, key) for key in config.sub_configs)):
            for key, value in getattr(part, "__dict__", {}).copy().items():
                if "drop" in key and type(value) is float:
                    setattr(part, key, 0.0)
        return config

    def _built(self, config: Any, device: str) -> Any:
        try:
            with torch.device(device):
                return self._class._from_config(config, dtype=torch.float32).train()
        except Exception as error:
            raise InputError(f"transformers cannot build {self.name} from its config: {error}") from error

    def graph(
        self,
        *,
        batch: int,
        seq: int | None = None,
        dtype: DTypeLike | None = None,
        forward_only: bool = False,
        trainable: str | Iterable[str] | None = None,
        lora_rank: int | None = None,
        padded: bool = False,
        dropout: bool = True,
    ) -> Graph:
        """The inputs are those of `transformers`, so a causal model shifts its labels itself."""
        config = self._config(dropout)
        text = config.get_text_config()
        context = getattr(text, "max_target_positions", None) or getattr(text, "max_position_embeddings", None) or 512
        seq = whole_number(
            min(context, DEFAULT_SEQUENCE) if seq is None else seq, "The sequence length", 1, MAX_POSITIONS
        )
        module = self._built(config, "meta")
        inputs = _example(module, whole_number(batch, "The batch size", 1, MAX_BATCH), seq, forward_only, padded)
        job: dict[str, Any] = {"forward_only": forward_only, "trainable": trainable, "lora_rank": lora_rank}
        graph = trace_module(module, name=self.name, dtype=BFLOAT16 if dtype is None else dtype, **job, **inputs)
        if not forward_only and not graph.trainable:
            raise InputError(
                f"{self._class.__name__} computes no loss from labels. Ask for a forward-only job, "
                "or give the module and a loss_fn to planner.trace."
            )
        return graph

    @cached_property
    def pretrained(self) -> bool:
        """For a model on the hub, asking downloads the weights."""
        return Checkpoint.find(self._files) is not None

    def weights(self, graph: Graph, seed: int = 0) -> Mapping[str, Any]:
        """The whole model is built on the host."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(whole_number(seed, "The seed", 0))
            if self.pretrained and (config := self._files.find("config.json")):
                options = {"config": self._config(), "use_safetensors": True, "local_files_only": True}
                module = self._class.from_pretrained(config.parent, **options)
            else:
                module = self._built(self._config(), "cpu")
        stored = (*module.named_parameters(), *module.named_buffers())
        return {name: to_numpy(tensor) for name, tensor in stored if name in graph.parameters}

    def batches(self, graph: Graph, *, text: str | Path | None = None, seed: int = 0) -> Batches:
        """A text serves as both the input and the labels, which is how a causal model learns."""
        if text is None:
            return _random_batches(graph, seed)
        shapes = {key: graph.tensors[tensor].shape for key, tensor in graph.inputs.items()}
        if not self._class.__name__.endswith(("ForCausalLM", "LMHeadModel")) or "input_ids" not in shapes:
            raise InputError(f"{self._class.__name__} is no causal language model. Leave out the text.")
        tokens = tokenize(Path(text), self._files, self._config().get_text_config().vocab_size)
        offsets = np.arange(np.prod(shapes["input_ids"])).reshape(shapes["input_ids"])

        def batch(step: int) -> dict[str, Any]:
            ids = tokens[(step * offsets.size + offsets) % len(tokens)].astype(np.int64)
            return {key: np.ones_like(ids) if key == "attention_mask" else ids for key in shapes}

        return batch


def _architecture(values: Mapping[str, Any]) -> Any:
    import transformers
    from transformers.models.auto import configuration_auto, modeling_auto

    kind, known = values["model_type"], configuration_auto.CONFIG_MAPPING_NAMES
    if kind not in known:
        raise InputError(f"model_type is {kind!r}, which transformers does not know. {suggest(kind, known)}")
    tables = [getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in _HEADS]
    usual = [table[kind] for table in (*tables, modeling_auto.MODEL_MAPPING_NAMES) if kind in table]
    names = values.get("architectures") or usual
    name = names[0] if isinstance(names, list) and names else names
    name = name[0] if isinstance(name, tuple) else name
    found = getattr(transformers, name, None) if isinstance(name, str) else None
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise InputError(f"architectures is {names!r:.80}, which names no model of transformers. Try {usual[:1]}.")
    return found


def _cleaned(values: Mapping[str, Any]) -> dict[str, Any]:
    """Without the choice of kernels, by which a config could have code fetched from the hub."""
    cleaned: dict[str, Any] = {}
    for key, value in values.items():
        if key.endswith(("layers", "layer")) and type(value) is int:
            whole_number(value, key, -MAX_LAYERS, MAX_LAYERS)
        if "implementation" not in key:
            cleaned[key] = _cleaned(value) if isinstance(value, dict) else value
    return cleaned


def _example(module: Any, rows: int, length: int, forward_only: bool, padded: bool) -> dict[str, Any]:
    config, main, taken = module.config, module.main_input_name, signature(module.forward).parameters
    tokens = torch.empty(rows, length, dtype=torch.int64, device="meta")
    if main == "input_ids":
        inputs = {main: tokens} | ({"attention_mask": tokens} if padded else {})
    elif main == "pixel_values" and hasattr(config, "num_channels"):
        side = getattr(config, "image_size", 224)
        inputs = {main: torch.empty(rows, config.num_channels, *np.broadcast_to(side, 2).tolist(), device="meta")}
    elif main == "input_features" and hasattr(config, "max_source_positions"):
        inputs = {main: torch.empty(rows, config.num_mel_bins, 2 * config.max_source_positions, device="meta")}
    else:
        raise InputError(f"The config does not give the shape of {main}. Give the module and a batch to planner.trace.")
    if not forward_only and "labels" in taken:
        inputs["labels"] = tokens[:, 0] if _ONE_LABEL.search(type(module).__name__) else tokens
    elif "decoder_input_ids" in taken:
        inputs["decoder_input_ids"] = tokens
    return inputs


def _random_batches(graph: Graph, seed: int) -> Batches:
    """Normal floats, masks of ones, and integers below the smallest size of whatever they index."""
    seed, limits = whole_number(seed, "The seed", 0), dict[int, int]()
    for node in reversed(graph.nodes):
        if node.op in ("embedding", "cross_entropy"):
            reached, size = node.inputs[1:], graph.shape_of(node.inputs[0])[0 if node.op == "embedding" else -1]
        elif node.output in limits and node.op in ("concatenate", "copy", "slice", "where"):
            reached, size = node.inputs, limits[node.output]
        else:
            continue
        limits.update({operand.tensor: min(size, limits.get(operand.tensor, size)) for operand in reached})

    def batch(step: int) -> dict[str, Any]:
        rng, arrays = np.random.default_rng([seed, step]), {}
        for key, index in graph.inputs.items():
            _, _, dtype = tensor = graph.tensors[index]
            drawn: Any = rng.standard_normal(tensor.shape) if is_float(dtype) else np.ones(tensor.shape)
            arrays[key] = np.asarray(
                rng.integers(limits[index], size=tensor.shape) if index in limits else drawn, dtype
            )
        return arrays

    return batch
