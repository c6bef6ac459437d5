import json
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest

from mesh import GPU, Cluster, InputError, NodeGroup
from planner.cli import main
from planner.cost.fitting import fit
from planner.cost.prices import matmul_seconds, streaming_seconds
from planner.measure import calibration

H100 = GPU.preset("h100")


def test_a_fit_recovers_constants_despite_an_outlier_and_leaves_alone_what_it_cannot_see():
    depths = np.geomspace(64, 16384, 30)

    def predict(values):
        return matmul_seconds(replace(H100, calibration=values), "bfloat16", 1, 8192, 8192, depths)

    measured = predict({"matmul": 0.5, "tile_overhead": 400})
    measured[7] *= 3
    found = fit({"matmul": 0.9, "tile_overhead": 50, "flash_1": 0.3}, predict, measured)
    assert found == pytest.approx({"matmul": 0.5, "tile_overhead": 400, "flash_1": 0.3}, rel=0.02)


def test_a_calibration_changes_prices_and_survives_every_form_of_a_cluster(tmp_path):
    gpu = replace(H100, calibration={"streaming": 0.5, "launch_seconds": 1e-05})
    assert streaming_seconds(gpu, 1e9) == pytest.approx(1e-5 + 2e9 / H100.memory_bandwidth)
    cluster = Cluster([NodeGroup(gpu, 2, 8)])
    cluster.to_toml(tmp_path / "cluster.toml")
    copies = Cluster.parse(tmp_path / "cluster.toml"), Cluster.from_proto(cluster.to_proto())
    assert all(copy == cluster != Cluster("2x8xh100") for copy in copies)
    assert deepcopy(gpu) == gpu


@pytest.mark.parametrize(
    ("values", "message"),
    [({"matmull": 1}, "Did you mean 'matmul'"), ({"matmul": 0}, "calibration.matmul"), (3, "as a table")],
)
def test_a_bad_calibration_is_refused(values, message):
    with pytest.raises(InputError, match=message):
        replace(H100, calibration=values)


def test_the_command_writes_a_cluster_that_can_be_planned_for(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(calibration, "CPU_PROBES", (calibration.Probe(True, 1, 128, 64, 256, 2, 128),))
    monkeypatch.setattr(calibration, "_LINK_BYTES", 2**20)
    path = str(tmp_path / "local.toml")
    assert main(["calibrate", "--device", "cpu", "-o", path, "--json"]) == 0
    found, gpu = json.loads(capsys.readouterr().out), Cluster.parse(path).groups[0].gpu
    assert found["calibration"] == gpu.calibration
    assert {"matmul", "attention", "streaming", "sustained", "launch_seconds"} <= gpu.calibration.keys()
    assert gpu.link_bandwidth != GPU.preset("cpu").link_bandwidth
    assert main(["plan", "tiny", "--cluster", path, "--batch", "2"]) == 0
