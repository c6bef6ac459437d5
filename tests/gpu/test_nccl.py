"""Real NCCL, with a process for each rank. Ranks share GPUs where there are too few."""

import json

import pytest

from support.conformance import CASES, RANKS
from support.decoders import small_config
from support.launching import MESHPLAN, PROGRAM, finish, started_like_torchrun

SECONDS = 150  # for a job. Its ranks give up sooner than that, and say whom they waited for.


def run_job(size, command):
    """What rank 0 printed."""
    variables = {"MESHPLAN_TIMEOUT": SECONDS - 50, "NCCL_DEBUG": "WARN", "NCCL_DEBUG_FILE": "/dev/stderr"}
    with started_like_torchrun(size, command, **variables) as ranks:
        done = [finish(process, SECONDS) for process in ranks.values()]
    assert [one.returncode for one in done] == [0] * size, "\n".join(one.stdout + one.stderr[-3000:] for one in done)
    return done[0].stdout


def test_conformance():
    assert set(run_job(RANKS, [*PROGRAM, "conform", "cuda"]).split()) >= set(CASES)


def test_random_plans():
    assert "4 plans passed" in run_job(4, [*PROGRAM, "train", "cuda", 2, "mlp", "gpt2"])


@pytest.mark.parametrize("recipe", ["--pp 2 --dp 2 --zero 1 --micro-batch 1", "--dp 2 --tp 2 --zero 3"])
def test_a_run_matches_one_rank(recipe, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(small_config("llama")))
    flags = f"--cluster 4xh100 --batch 8 --seq 8 --steps 3 --dtype float32 --device cuda --check --json {recipe}"
    report = json.loads(run_job(4, [*MESHPLAN, "run", tmp_path / "config.json", *flags.split()]))
    assert (report["backend"], report["processes"]) == ("cupy", 4)
    assert report["max_error"] < 1e-4


@pytest.mark.parametrize(("fault", "message"), [("killed", "Rank 1 died"), ("hangs", "waiting for rank 1")])
def test_a_fault_ends_the_other_rank(fault, message):
    with started_like_torchrun(2, [*PROGRAM, "fail", "cuda", fault, 1], MESHPLAN_TIMEOUT=30) as ranks:
        done = finish(ranks[0], SECONDS)
    assert done.returncode == 1 and message in done.stderr, done.stderr
    assert done.stdout, "The fault came before the training."
