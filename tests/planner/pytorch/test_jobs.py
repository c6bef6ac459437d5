"""`parallelize` on real gloo processes. One launch serves all the cases in `support.torch_cases`."""

import re
import sys

import pytest

from support import launching
from support.conformance import CASES
from support.torch_models import MODELS

VARIABLES = {"OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}


def test_architectures_features_and_the_transport():
    done = launching.run([sys.executable, "-m", "support.torch_jobs"], 400, **VARIABLES)
    assert done.returncode == 0, done.stdout + done.stderr[-6000:]
    passed = {line.rpartition(" on ")[0] for line in done.stdout.splitlines()}
    assert passed >= {f"{name}, {kind}" for name in MODELS for kind in ("searched", "random")}
    assert passed >= {"lora", "idle_rank", "checkpoints", *CASES}


@pytest.mark.hub
def test_the_example_fine_tunes_pretrained_weights(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("openai-community/gpt2", "model.safetensors")
    except OSError as error:
        pytest.skip(f"The hub cannot be reached: {error}")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    script = launching.ROOT / "examples" / "finetune_torchrun.py"
    options = ["--steps", 2, "--batch", 2, "--seq", 16, "--out", tmp_path, "--text", launching.ROOT / "README.md"]
    done = launching.run([*torchrun, "--nproc-per-node", 2, script, *options], 300, **VARIABLES)
    assert done.returncode == 0, done.stderr[-4000:]
    before, after = map(float, re.search(r"first batch: (\S+) before, (\S+) after", done.stdout).groups())
    assert after < before < 8  # random weights would give 10.8
    assert (tmp_path / "model.safetensors").stat().st_size > 4 * 124e6
