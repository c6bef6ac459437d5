"""Each reader of text that people write, given a good file with some words swapped, reads it or raises InputError."""

import json
import random
import re

import pytest

import planner
from mesh import Cluster, InputError
from planner.frontend.huggingface.presets import PRESETS
from planner.runs import read_runs
from planner.solver import iopddl

CLUSTER = """version = 1
headroom = 0.06
[[groups]]
gpu = "a10"
memory = "22GiB"
tflops = { bfloat16 = 125, float32 = 31.2 }
memory_gb_per_second = 600
link_gb_per_second = 32
generation = "ada"
nodes = 2
devices_per_node = 4
"""
RUNS = """stack,gpu,gpus,arch,layers,hidden,heads,ffn,vocab,seq,global_batch,tp,zero,sequence_parallel,step_seconds
megatron,h100,2,gpt,2,64,4,256,300,16,8,2,0,true,0.125
"""
NODES = {"intervals": [[0, 2], [1, 3]], "costs": [[1, 3], [1, 2]], "usages": [[8, 2], [8, 2]]}
PROBLEM = {"problem": {"nodes": NODES, "edges": {"nodes": [[0, 1]], "costs": [[0, 1, 5, 0]]}, "usage_limit": 10}}
# Its type stays whole, since another one would be looked up in `transformers`, which is slow to import.
CONFIG = json.dumps({key: value for key, value in PRESETS["tiny-moe"].items() if key != "model_type"})[1:]

READERS = {
    "cluster.toml": ("", CLUSTER, Cluster.parse),
    "config.json": ('{"model_type": "mixtral", ', CONFIG, lambda path: planner.load(path, batch=2, seq=8)),
    "runs.csv": ("", RUNS, read_runs),
    "problem.json": ("", json.dumps(PROBLEM), lambda path: iopddl.read(path).graph()),
}
WORD = re.compile(r'"[^"\n]*"|[\w.+-]+|\[[^\[\]]*\]')
ODD = ["", "0", "-1", "1.5", "1e999", "1e-320", "nan", "9" * 30, "9" * 5000, "²", "\0", "1979-05-27"]
ODD += ["true", "null", '""', '"x"', '"\\ud800"', "[]", "[[]]", "[1]", "{}"]


def mutated(text, chance):
    for _ in range(chance.randint(1, 2)):
        words = list(WORD.finditer(text))
        word, other = chance.choice(words), chance.choice([*ODD, *(one[0] for one in chance.sample(words, 4))])
        text = text[: word.start()] + other + text[word.end() :]
    return text


@pytest.mark.parametrize("name", READERS)
def test_a_damaged_file_is_read_or_refused(name, tmp_path):
    (fixed, text, read), path, chance, refused = READERS[name], tmp_path / name, random.Random(0), 0
    path.write_text(fixed + text, encoding="utf-8")
    read(path)
    for _ in range(400):
        path.write_text(fixed + mutated(text, chance), encoding="utf-8")
        try:
            read(path)
        except InputError:
            refused += 1
    assert refused > 200
