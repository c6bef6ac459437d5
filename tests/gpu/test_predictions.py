import pytest

import planner
from cuda_kernels import open_backend
from mesh import Cluster
from planner.cost.efficiencies import efficiency_of
from planner.measure.calibration import calibrate
from planner.measure.meters import memory_gauge
from planner.measure.rehearsal import rehearse


def test_the_gauge_follows_the_pool():
    backend = open_backend("cuda")
    with memory_gauge(backend) as usage, backend.activate():
        kept, dropped = backend.xp.empty(2**20, "uint8"), backend.xp.empty(2**22, "uint8")
        del dropped
    assert (usage.now, usage.peak) == (kept.nbytes, 2**20 + 2**22)


@pytest.mark.parametrize(
    "recipe",
    [
        {"dp": 1, "micro_batch": 8},
        {"dp": 4, "zero": 3, "micro_batch": 4},
        {"dp": 2, "tp": 2, "pp": 2, "zero": 1, "sequence_parallel": True, "micro_batch": 4},
    ],
    ids=["alone", "zero-3", "3d"],
)
def test_a_rehearsal_peaks_as_predicted(recipe):
    plan = planner.estimate(planner.load("gpt2", batch=32, seq=512), "8xh100", device="cpu", **recipe)
    for stage in rehearse(plan, device="cuda"):
        assert stage.predicted_peak_bytes == pytest.approx(stage.peak_bytes, rel=0.05)
        assert stage.seconds > 0


def test_calibration_writes_a_file_that_reads_back(tmp_path):
    cluster = calibrate("cuda").cluster
    cluster.to_toml(tmp_path / "local.toml")
    assert Cluster.parse(tmp_path / "local.toml") == cluster
    gpu = cluster.groups[0].gpu
    assert {"host_seconds", "matmul", "attention", "streaming", "sustained"} <= gpu.calibration.keys()
    fit = efficiency_of(gpu)
    assert 0.01 < fit.matmul * fit.sustained < 1.5  # wide, since other tests share the device
