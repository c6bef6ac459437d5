import json

import pytest

from strategy import Plan

SIZE = "size tiny --batch 2 --seq 8 --gpu"


def test_reports_are_written_beside_clean_json(meshplan, as_json, tmp_path):
    found = as_json("estimate tiny --cluster 1xh100 --batch 1 --seq 8 -o plan.pb --html page.html")
    assert "<h1>tiny" in (tmp_path / "page.html").read_text("utf-8")
    assert as_json("show plan.pb --trace step.json") == found
    assert json.loads((tmp_path / "step.json").read_text())["traceEvents"]
    exported = as_json("show plan.pb --export megatron")
    assert exported["full_plan_seconds"] == Plan.load("plan.pb").step_seconds
    assert exported["environment"] == {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    assert "--training.seq_len 8" in meshplan("show plan.pb --export torchtitan")[1]
    status, out, err = meshplan("show plan.pb --trace missing/step.json")
    assert (status, out) == (2, "") and "missing/step.json" in err


def test_size_gives_time_and_cost_at_each_gpus_price(as_json):
    rows = as_json(f"{SIZE} H100 a100 --tokens 2B --days 1000 --price 3 2")
    assert [(row["gpu"], row["devices"]) for row in rows if row["smallest"]] == [("h100", 1), ("a100-40gb", 1)]
    for row in rows:
        hours = 2e9 / (2 * 8) * row["step_seconds"] / 3600
        cost = hours * row["devices"] * (3 if row["gpu"] == "h100" else 2)
        assert (row["days"], row["cost"], row["cost_per_billion_tokens"]) == pytest.approx((hours / 24, cost, cost / 2))
        assert row["on_time"]


def test_size_finds_the_smallest_that_fits(meshplan):
    status, out, _ = meshplan(f"{SIZE} h100 --memory 2MiB")
    assert status == 0 and "predictions" in out and "h100: it fits on 2." in out and "cost" not in out
    assert meshplan("plan tiny --batch 2 --seq 8 --cluster 1xh100 --memory 2MiB")[0] == 3


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("h101", "Did you mean 'h100'"),
        ("h100 --days 3", "Give --tokens too"),
        ("h100 --tokens 0", "--tokens must be"),
        ("h100 --tokens lots", "such as 3e11"),
        ("h100 --tokens 1T --days nan", "--days must be"),
        ("h100 --price -1", "--price must be"),
        ("h100 --price 1 2", "one for each"),
    ],
)
def test_size_refuses_bad_input(meshplan, flags, words):
    status, out, err = meshplan(f"{SIZE} {flags}")
    assert (status, out) == (2, "") and words in err
