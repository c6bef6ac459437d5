import ctypes
from dataclasses import replace

import pytest

from mesh import GPU, Cluster, InputError


def board(name, gib, multiprocessors, capability, clock=1_695_000, memory_clock=6_251_000, bus=384):
    attributes = {13: clock, 16: multiprocessors, 36: memory_clock, 37: bus, 75: capability[0], 76: capability[1]}
    return {"name": name, "memory": int(gib * 2**30), **attributes}


H100 = board("NVIDIA H100 80GB HBM3", 79, 132, (9, 0))
A10 = board("NVIDIA A10", 22, 72, (8, 6))


class FakeDriver:
    """The calls of libcuda that describe devices. Returning nothing stands for status 0."""

    def __init__(self, boards):
        self.boards = boards

    def cuInit(self, flags):
        return 0 if self.boards else 100

    def cuDeviceGetCount(self, out):
        out[0] = len(self.boards)

    def cuDeviceGet(self, out, ordinal):
        out[0] = ordinal

    def cuDeviceGetName(self, out, size, device):
        out.value = self.boards[device.value]["name"].encode()

    def cuDeviceTotalMem_v2(self, out, device):
        out[0] = self.boards[device.value]["memory"]

    def cuDeviceGetAttribute(self, out, which, device):
        if which not in self.boards[device.value]:
            return 1
        out[0] = self.boards[device.value][which]
        return 0


@pytest.fixture
def local(monkeypatch):
    def with_boards(*boards):
        monkeypatch.setattr(ctypes, "CDLL", lambda name: FakeDriver(boards))
        return Cluster.parse("LOCAL")

    return with_boards


def test_without_a_gpu_there_is_one_cpu_device(local):
    assert str(local()) == "1xcpu"


def test_without_a_driver_there_is_one_cpu_device(monkeypatch):
    def missing(name):
        raise OSError(name)

    monkeypatch.setattr(ctypes, "CDLL", missing)
    assert str(Cluster.local()) == "1xcpu"


def test_a_known_gpu_takes_its_preset_and_its_real_memory(local):
    assert local(H100, H100).groups[0].gpu == replace(GPU.preset("h100"), memory_bytes=79 * 2**30)


@pytest.mark.parametrize(
    ("boards", "spec"),
    [
        ([H100, H100, A10, H100], "2xh100"),
        ([board("NVIDIA A100-SXM4-80GB", 79.2, 108, (8, 0))], "1xa100-80gb"),
        ([board("Tesla V100-SXM2-16GB", 15.8, 80, (7, 0))], "1xv100-16gb"),
        ([board("NVIDIA GeForce RTX 4090", 23.5, 128, (8, 9))], "1xrtx4090"),
        ([board("NVIDIA A100 80GB PCIe", 79.2, 108, (8, 0))], "1xa100-80gb-pcie"),
    ],
)
def test_boards_are_told_apart(local, boards, spec):
    assert str(local(*boards)) == spec


def test_an_unknown_gpu_is_estimated_from_its_clocks(local):
    gpu = local(A10).gpu_of(0)
    assert gpu.peak_flops("bfloat16") == pytest.approx(125e12, rel=0.01)  # NVIDIA's figures for the A10
    assert gpu.peak_flops("float32") == pytest.approx(31.2e12, rel=0.01)
    assert gpu.memory_bandwidth == pytest.approx(600e9, rel=0.01)


def test_a_failing_driver_is_reported(local):
    with pytest.raises(InputError, match="cuDeviceGetAttribute failed on GPU 0"):
        local({"name": "broken", "memory": 2**30})
