"""Training batches, from a text file or at random. Each is a pure function of its step, so a run can resume."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mesh.errors import InputError
from mesh.files import read_text
from planner.frontend.huggingface.files import MAX_JSON_CHARACTERS, Files
from strategy.graph import Graph

Batches = Callable[[int], dict[str, NDArray[np.integer]]]

MAX_TEXT_CHARACTERS = 2**30
# A tokenizer needs about a hundred bytes for each character, so long texts go through it in pieces of whole lines.
_PIECE = re.compile(r".{1,1000000}[^\n]*\n*", re.DOTALL)


def tokenize(path: Path, files: Files, vocabulary: int) -> NDArray[np.integer]:
    text = read_text(path, MAX_TEXT_CHARACTERS)
    tokenizer = files.find("tokenizer.json")
    tokens = _encode(text, tokenizer) if tokenizer else np.frombuffer(text.encode(), np.uint8)
    if not text.strip() or not tokens.size:
        raise InputError(f"{path} holds no text to train on.")
    if (largest := int(tokens.max())) >= vocabulary:
        source = f"{tokenizer} gives" if tokenizer else "The model has no tokenizer.json, and reading bytes gives"
        raise InputError(
            f"{source} token {largest} for {path}, but vocab_size is {vocabulary}. "
            "Put the model's own tokenizer.json in its folder."
        )
    return tokens


def _encode(text: str, path: Path) -> NDArray[np.integer]:
    from tokenizers import Tokenizer

    definition = read_text(path, MAX_JSON_CHARACTERS)
    try:
        tokenizer = Tokenizer.from_str(definition)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        pieces = [
            np.array(tokenizer.encode(piece[0], add_special_tokens=False).ids, np.uint32)
            for piece in _PIECE.finditer(text)
        ]
    except Exception as error:  # The library raises no narrower type.
        raise InputError(f"{path} is not a working tokenizer: {error}. Download it again.") from error
    return np.concatenate([np.empty(0, np.uint32), *pieces])


def text_batches(graph: Graph, tokens: NDArray[np.integer]) -> Batches:
    """Rows follow each other through the text, and start over at its end."""
    rows, length = _shape(graph)
    offsets = np.arange(rows)[:, None] * length + np.arange(length + 1)
    return lambda step: _batch(graph, tokens[(step * rows * length + offsets) % len(tokens)])


def random_batches(graph: Graph, vocabulary: int, seed: int) -> Batches:
    rows, length = _shape(graph)
    return lambda step: _batch(graph, np.random.default_rng([seed, step]).integers(vocabulary, size=(rows, length + 1)))


def _shape(graph: Graph) -> tuple[int, ...]:
    return graph.tensors[graph.inputs["tokens"]].shape


def _batch(graph: Graph, rows: NDArray[np.integer]) -> dict[str, NDArray[np.integer]]:
    """The graph's inputs, from rows with one token more than its sequence."""
    values = {"tokens": rows[:, :-1], "labels": rows[:, 1:], "attention_mask": np.ones_like(rows[:, 1:])}
    return {name: values[name].astype(graph.tensors[tensor].dtype) for name, tensor in graph.inputs.items()}
