import json
from dataclasses import replace

import numpy as np
import pytest

import planner
from cuda_kernels import open_backend
from cuda_kernels.transport import AllGather, AllToAll, Receive, ReduceScatter, Send, Start, Wait
from mesh import Cluster, DoesNotFitError, InputError
from planner.cli import main
from planner.measure.meters import memory_gauge
from planner.measure.rehearsal import rehearse
from planner.measure.stand_ins import Noise, StandInTransport
from support.decoders import small_config

CPU = open_backend("cpu")
# Large enough that Python's own objects, about 1 MiB, don't matter.
LLAMA = small_config("llama", hidden_size=384, intermediate_size=1024, vocab_size=4096)
GPT = small_config("gpt2", n_embd=384, n_head=6, n_positions=64, vocab_size=3001, attn_pdrop=0)


@pytest.fixture
def model_of(tmp_path):
    def opened(config):
        (tmp_path / "model.json").write_text(json.dumps(config))
        return planner.open_model(tmp_path / "model.json")

    return opened


@pytest.mark.parametrize(
    ("config", "dtype", "recipe"),
    [
        (LLAMA, "float32", {"micro_batch": 4}),
        (LLAMA, "bfloat16", {"micro_batch": 2, "recompute": "full"}),
        (GPT, "bfloat16", {"micro_batch": 4, "recompute": "selective", "optimizer": "sgd"}),
        (GPT, "float32", {"micro_batch": 2}),
    ],
)
def test_the_trainer_peaks_as_predicted(model_of, config, dtype, recipe):
    model = model_of(config)
    graph = model.graph(batch=4, seq=64, dtype=dtype)
    plan = planner.estimate(graph, "1xcpu", **recipe)
    params = {name: np.asarray(value[:]) for name, value in model.weights(graph).items()}
    with memory_gauge(CPU) as usage:
        planner.Trainer(plan, params, device="cpu").step(model.batches(graph)(0))
    assert plan.peak_bytes == pytest.approx(usage.peak, rel=0.05)


@pytest.mark.parametrize(
    "recipe",
    [{"zero": 0}, {"zero": 1, "micro_batch": 2}, {"zero": 2}, {"zero": 3}, {"zero": 1, "pp": 2, "micro_batch": 2}],
    ids=str,
)
def test_one_rank_of_many_peaks_as_predicted(model_of, recipe):
    plan = planner.estimate(model_of(LLAMA).graph(batch=8, seq=16, dtype="float32"), "4xcpu", **recipe)
    results = list(rehearse(plan, device="cpu"))
    assert [one.stage for one in results] == list(range(recipe.get("pp", 1)))
    for one in results:
        assert one.predicted_peak_bytes == sum(plan.prediction.memory[one.stage])
        assert one.predicted_peak_bytes == pytest.approx(one.peak_bytes, rel=0.05)


@pytest.mark.parametrize(
    ("model", "job", "recipe", "micro_batches"),
    [
        ("tiny", {}, {"pp": 2, "tp": 2, "cp": 2, "sequence_parallel": True}, [3, 2]),
        ("tiny", {}, {"pp": 2, "schedule": "gpipe", "dp": 256}, [4, 4]),
        ("tiny", {}, {"pp": 2, "virtual_stages": 2, "tp": 2, "dp": 16, "micro_batch": 16}, [4, 4]),
        ("tiny", {"forward_only": True}, {"tp": 2, "dp": 128}, [2]),
        ("tiny-moe", {}, {"ep": 4}, [2]),
    ],
)
def test_a_plan_for_512_devices_runs_only_until_its_memory_repeats(model, job, recipe, micro_batches):
    plan = planner.estimate(planner.load(model, batch=1024, seq=8, **job), "64x8xh100", **recipe)
    results = list(rehearse(plan, device="cpu"))
    assert [one.micro_batches for one in results] == micro_batches
    for one, stage in zip(results, plan.stages, strict=True):
        assert one.rank in stage.mesh and one.fits
        assert one.seconds > 0 and one.predicted_seconds > 0


def test_stand_ins_answer_with_fresh_arrays_of_the_right_size():
    data = np.arange(1, 6, dtype=np.float32)

    def work():
        gathered = yield AllGather((0, 1, 2), data, (5, 5, 2))
        ticket = yield Start((ReduceScatter((0, 1), data, (3, 2)), AllToAll((0, 1), data[:0], (0, 0), (4, 3))))
        yield Send(0, "tag", data)
        return gathered, *(yield Wait(ticket)), (yield Receive(0, "tag", 100_000, np.dtype(np.float32)))

    answers = StandInTransport(1, CPU, Noise(CPU)).run({1: work()})[1]
    assert [answer.size for answer in answers] == [12, 2, 7, 100_000]
    assert all(answer.all() and not np.shares_memory(answer, data) for answer in answers)


def test_what_cannot_be_rehearsed_is_refused_before_it_starts(monkeypatch):
    plan = planner.estimate(planner.load("tiny", batch=2, seq=8), "2xh100")
    with pytest.raises(InputError, match="stage"):
        rehearse(plan, stages=[1], device="cpu")
    monkeypatch.setattr("planner.measure.rehearsal.free_bytes", lambda backend: 1000)
    with pytest.raises(DoesNotFitError, match="larger device"):
        rehearse(plan, device="cpu")


def test_the_command_reports_each_stage_and_fails_where_one_does_not_fit(tmp_path, capsys):
    path = str(tmp_path / "plan.pb")
    plan = planner.estimate(planner.load("tiny", batch=2, seq=8), "2xh100", pp=2)
    plan.save(path)
    assert main(["rehearse", path, "--device", "cpu", "--stage", "1", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["fits"], found["gpu"], [stage["rank"] for stage in found["stages"]]) == (True, "cpu", [1])

    replace(plan, cluster=Cluster.parse("2xh100", memory="1MiB")).save(path)
    assert main(["rehearse", path, "--device", "cpu"]) == 3
    out, err = capsys.readouterr()
    assert ": NO" in out and "Stage 0 took" in err
