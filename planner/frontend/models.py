"""From what a user calls a model (a preset, a config file, a folder or a hub id) to its graph."""

import os
import re
from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, TypeAlias

from numpy.typing import DTypeLike

from mesh.errors import InputError, suggest
from planner.frontend.huggingface.config import FAMILIES, is_other_architecture, read_config
from planner.frontend.huggingface.files import CONFIG, Files, Folder, Hub, NoFiles, read_json
from planner.frontend.huggingface.model import Model
from planner.frontend.huggingface.presets import PRESETS
from strategy.graph import Graph

if TYPE_CHECKING:
    from planner.frontend.pytorch.models import ExportedModel, TransformersModel

__all__ = ["PRESETS", "AnyModel", "Model", "load", "open_model"]

AnyModel: TypeAlias = "Model | ExportedModel | TransformersModel"

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.json)", re.ASCII | re.IGNORECASE)
_WEIGHT_FILES = (".bin", ".gguf", ".pt", ".pth", ".safetensors")


def load(
    model: str | os.PathLike[str],
    *,
    batch: int | None = None,
    seq: int | None = None,
    dtype: DTypeLike | None = None,
    forward_only: bool = False,
    trainable: str | Iterable[str] | None = None,
    lora_rank: int | None = None,
    padded: bool = False,
    dropout: bool = True,
) -> Graph:
    """The graph of a model for `batch` sequences of `seq` tokens. Only its config is read or downloaded.

    By default `seq` is the model's context but at most 4,096, and `dtype` is bfloat16. A `.pt2` file keeps the sizes
    and types that it was exported with.
    """
    return open_model(model).graph(
        batch=batch,  # type: ignore[arg-type]  # only a .pt2 file has a batch size of its own
        seq=seq,
        dtype=dtype,
        forward_only=forward_only,
        trainable=trainable,
        lora_rank=lora_rank,
        padded=padded,
        dropout=dropout,
    )


def open_model(model: str | os.PathLike[str]) -> AnyModel:
    """A model on disk comes before a preset of the same name, and both before the hub."""
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise InputError(f"A model is a preset, a config file, a folder or a hub id, not {model!r}.")
    given = os.fspath(model)
    # Unlike Path's methods, these functions answer for any text, however long or odd.
    path = Path(os.path.expanduser(given))  # noqa: PTH111
    is_folder, exists = os.path.isdir(path), os.path.exists(path)  # noqa: PTH110, PTH112

    if is_folder and (config := Folder(path).find(CONFIG)):
        return _read(path.resolve().name, config, Folder(path))
    if not is_folder and path.suffix.lower() == ".pt2":
        if not exists:
            raise InputError(f"There is no file {given}.")
        return _pytorch_models(given, "torch").ExportedModel(path)  # type: ignore[no-any-return]
    if not is_folder and path.suffix.lower() in _WEIGHT_FILES:
        raise InputError(f"{given} names a file of weights. Give the folder that holds it and its {CONFIG}.")
    if not is_folder and exists:
        return _read(path.stem, path, NoFiles())
    if (preset := given.lower()) in PRESETS:
        return Model(preset, read_config(PRESETS[preset]), NoFiles(), PRESETS[preset])
    if is_folder:
        raise InputError(f"The folder {given} has no {CONFIG}. Give the folder that holds the model's own files.")
    if isinstance(model, str) and _HUB_ID.fullmatch(given):
        hub = Hub(given)
        if config := hub.find(CONFIG):
            return _read(given, config, hub)
        raise InputError(f"{given} has no {CONFIG} on the Hugging Face hub. Choose a model in transformers' format.")
    if path.name != given or path.suffix.lower() == ".json":
        raise InputError(f"There is no file or folder {given}.")
    raise InputError(f"Unknown model {given!r}. {suggest(given, PRESETS)} A hub id is written owner/name.")


def _pytorch_models(subject: str, *packages: str) -> ModuleType:
    if not all(map(find_spec, packages)):
        raise InputError(f"{subject} takes {' and '.join(packages)} to read: pip install {' '.join(packages)}.")
    return import_module("planner.frontend.pytorch.models")


def _read(name: str, config: Path, files: Files) -> AnyModel:
    values = read_json(config)
    try:
        if is_other_architecture(values):
            kind, known = values["model_type"], ", ".join(FAMILIES)
            subject = f"This {kind!r} model is none of the built-in decoders ({known}), so it"
            models = _pytorch_models(subject, "torch", "transformers")
            return models.TransformersModel(name, values, files)  # type: ignore[no-any-return]
        return Model(name, read_config(values), files, values)
    except InputError as error:
        raise InputError(f"{config}: {error}") from error
