from math import inf

import numpy as np
import pytest

from mesh.errors import InputError
from planner.runtime.check import LIMIT, LIMIT_16_BIT, Record, check, compare, relative_errors
from support.random_plans import plan_by_size
from support.running import not_emulated, plant_doubled_gradient
from support.zoo import ZOO


def checked(open_backends, name):
    graph, params, batch = ZOO[name]()
    device = "cuda" if open_backends(1)[0].name == "cupy" else "cpu"
    return check(plan_by_size(graph, (3, 2), (11, 2), micro_batches=2), params, [batch] * 3, device=device)


@not_emulated
@pytest.mark.parametrize(
    ("name", "limit"), [("gpt2", LIMIT), ("gpt2_forward_only", LIMIT), ("mistral_in_bfloat16", LIMIT_16_BIT)]
)
def test_a_right_plan_passes(open_backends, name, limit):
    verdict = checked(open_backends, name)
    assert verdict.passed and verdict.limit == limit and verdict.max_error < limit / 4


@not_emulated
@pytest.mark.parametrize(
    ("name", "weight"), [("gpt2", "transformer.ln_f.bias"), ("mistral_in_bfloat16", "model.norm.weight")]
)
def test_a_planted_doubled_gradient_fails(open_backends, name, weight, monkeypatch):
    plant_doubled_gradient(monkeypatch, weight)
    verdict = checked(open_backends, name)
    assert not verdict.passed and verdict.worst == f"the gradient of {weight}"
    assert verdict.max_error == pytest.approx(1, abs=0.05)


def test_the_error_is_relative_with_a_floor_from_the_global_norm():
    expected = {"large": np.array([3.0, 4.0]), "zero": np.zeros(1), "exact": np.zeros(1, bool)}
    found = {"large": np.array([3.0, 4.5]), "zero": np.array([1e-5]), "exact": np.zeros(1, bool)}
    assert relative_errors(found, expected) == pytest.approx({"large": 0.1, "zero": 0.02, "exact": 0})


@pytest.mark.parametrize(
    ("found", "expected"), [(np.nan, 1), (1, np.nan), (np.nan, np.nan), (inf, inf), (1, inf), (inf, 1)]
)
def test_what_is_not_a_number_never_passes(found, expected):
    graph, good = ZOO["mlp"]().graph, np.ones(2)
    in_a_loss = (Record([1.0, float(x), 1.0], {"a": good}) for x in (found, expected))
    in_a_gradient = (Record([1.0], {"a": good, "b": np.array([1.0, x]), "c": good}) for x in (found, expected))
    assert compare(graph, *in_a_loss) == (inf, "the loss of step 2", LIMIT)
    assert compare(graph, *in_a_gradient) == (inf, "the gradient of b", LIMIT)


def test_a_missing_or_misshapen_result_never_passes():
    assert relative_errors({"a": np.ones(1), "c": np.ones(2)}, {"a": np.ones(2), "b": np.ones(2)}) == dict.fromkeys(
        "abc", inf
    )
    graph, params, _ = ZOO["mlp"]()
    with pytest.raises(InputError, match="one or more batches"):
        check(plan_by_size(graph), params, [])
