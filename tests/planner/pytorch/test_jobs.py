"""`parallelize` on real gloo processes. Each test starts Python once, for all the cases in `support.torch_cases`."""

import re
import sys

import pytest

from support import launching
from support.conformance import CASES, RANKS
from support.torch_jobs import passed_cases
from support.torch_models import MODELS


def test_architectures_train_as_in_one_process():
    passed = [re.fullmatch(r"(\w+), (.*) on (\d)", line).groups() for line in passed_cases("architectures")]
    assert {(name, size) for name, _, size in passed} == {(name, size) for name in MODELS for size in "234"}
    assert {name for name, kind, _ in passed if kind == "searched"} == set(MODELS)


def test_features_and_the_transport():
    expected = {"lora on 2", "idle_rank on 3", "checkpoints on 4", *(f"{name} on {RANKS}" for name in CASES)}
    assert set(passed_cases("features")) >= expected


@pytest.mark.hub
def test_the_example_fine_tunes_pretrained_weights(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("openai-community/gpt2", "model.safetensors")
    except OSError as error:
        pytest.skip(f"The hub cannot be reached: {error}")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    script = launching.ROOT / "examples" / "finetune_torchrun.py"
    options = ["--steps", 3, "--batch", 2, "--seq", 16, "--out", tmp_path, "--text", launching.ROOT / "README.md"]
    variables = {"OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    done = launching.run([*torchrun, "--nproc-per-node", 2, script, *options], 300, **variables)
    assert done.returncode == 0, done.stderr[-4000:]
    before, after = map(float, re.search(r"first batch: (\S+) before, (\S+) after", done.stdout).groups())
    assert after < before < 8  # random weights would give 10.8
    assert (tmp_path / "model.safetensors").stat().st_size > 4 * 124e6
