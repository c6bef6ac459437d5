import copy
import math
from dataclasses import replace

import pytest

from mesh import GPU, GPU_PRESETS, Cluster, InputError, NodeGroup


@pytest.mark.parametrize(
    ("spec", "text", "devices", "nodes"),
    [
        ("8xh100", "8xh100", 8, 1),
        ("h200", "1xh200", 1, 1),
        ("4X8XA100-80GB", "4x8xa100-80gb", 32, 4),
        (" 2x8xh100 + 2×8×a100-80gb ", "2x8xh100+2x8xa100-80gb", 32, 4),
        ("3x6xrtx4090", "3x6xrtx4090", 18, 3),
        ("64xb200", "8x8xb200", 64, 8),
        ("20xl40s", "2x8xl40s+4xl40s", 20, 3),
        ("1x16xv100", "1x16xv100-16gb", 16, 1),
        ("2048x8xh100", "2048x8xh100", 16384, 2048),
    ],
)
def test_specs(spec, text, devices, nodes):
    cluster = Cluster.parse(spec)
    assert (str(cluster), cluster.device_count, cluster.node_count) == (text, devices, nodes)
    assert len({cluster, Cluster(text), Cluster.parse(cluster), copy.deepcopy(cluster)}) == 1


def test_ranks_are_numbered_node_by_node_and_group_by_group():
    cluster = Cluster("2x2xh100+3xa100-40gb")
    assert cluster.node_ids.tolist() == [0, 0, 1, 1, 2, 2, 2]
    assert [cluster.gpu_of(rank).name for rank in (0, 3, 4, 6)] == ["h100", "h100", "a100-40gb", "a100-40gb"]
    for rank in (-1, 7):
        with pytest.raises(InputError, match="ranks 0 to 6"):
            cluster.gpu_of(rank)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("", "Cannot read"),
        ("8", "Cannot read"),
        ("-8xh100", "Cannot read"),
        ("8xh100+", "Cannot read"),
        ("2x2x2xh100", "Cannot read"),
        ("0xh100", "at least one"),
        ("2x0xh100", "Devices per node"),
        ("0x8xh100", "number of nodes"),
        ("8xh1000", "Did you mean 'h100'"),
        ("999999x8xh100", "at most 1,048,576"),
        ("missing.toml", "No such file"),
    ],
)
def test_bad_specs_are_refused(spec, message):
    with pytest.raises(InputError, match=message):
        Cluster.parse(spec)


@pytest.mark.parametrize(
    ("memory", "count"),
    [("60GiB", 60 * 2**30), ("80 GB", 80 * 10**9), ("1.5gib", 3 * 2**29), ("4096", 4096), (2**30, 2**30), (8e10, 8e10)],
)
def test_memory_replaces_every_capacity(memory, count):
    cluster = Cluster.parse("8xh100+8xb200", memory=memory)
    assert [group.gpu.memory_bytes for group in cluster.groups] == [count, count]


@pytest.mark.parametrize(
    "memory", [0, -1, 80, "80", "0GiB", "-4GiB", "lots", "60G", "1,5GB", math.nan, math.inf, 10**309]
)
def test_bad_memory_is_refused(memory):
    with pytest.raises(InputError, match="60GiB"):
        Cluster.parse("8xh100", memory=memory)


def test_the_network_is_per_node_and_defaults_to_an_adapter_per_device():
    assert Cluster("2x8xh100").groups[0].internode_bandwidth == 400e9
    assert Cluster("2x4xh100").groups[0].internode_bandwidth == 200e9
    assert Cluster.parse("2x8xh100", internode_gbps=100).groups[0].internode_bandwidth == 12.5e9


@pytest.mark.parametrize("gbps", [0, -100, math.nan, math.inf, 400e9, 10**309, "fast"])
def test_a_bad_network_is_refused(gbps):
    with pytest.raises(InputError, match="Gb/s"):
        Cluster.parse("2x8xh100", internode_gbps=gbps)


def test_headroom_is_kept_from_the_capacity():
    cluster = Cluster.parse("1xh100", memory=10**9)
    assert cluster.usable_bytes(cluster.gpu_of(0)) == 940_000_000
    assert Cluster.parse(replace(cluster, headroom=0.5), memory="2GB").headroom == 0.5
    for headroom in (-0.1, 1, 6, math.nan):
        with pytest.raises(InputError, match="Headroom"):
            Cluster("1xh100", headroom)


def test_peak_rates():
    h100, v100 = GPU.preset("H100"), GPU.preset("v100-32gb")
    assert (h100.peak_flops("bfloat16"), h100.peak_flops("float32")) == (989e12, 67e12)
    assert v100.peak_flops("bfloat16") == v100.peak_flops("float32") < v100.peak_flops("float16")
    with pytest.raises(InputError, match="Did you mean 'float16'"):
        h100.peak_flops("flaot16")


@pytest.mark.parametrize(
    "change",
    [
        {"name": "two words"},
        {"memory_bytes": 0},
        {"flops": {"bfloat16": 1e12}},
        {"flops": {"float32": math.nan}},
        {"flops": {"float32": 1e12, "fp8": 1e12}},
        {"memory_bandwidth": -1},
        {"link_bandwidth": 450},
        {"generation": "kepler"},
        {"multiprocessors": 0},
    ],
)
def test_bad_gpus_are_refused(change):
    with pytest.raises(InputError):
        replace(GPU.preset("h100"), **change)


def test_protobuf_keeps_everything():
    custom = GPU("mine", 12_345_678, {"float32": 1e13 / 3}, 1e12 / 7, 3e10, "ada", 60)
    cluster = Cluster([NodeGroup(gpu, 2, 3, 1e10 / 3) for gpu in (custom, *GPU_PRESETS.values())], headroom=0)
    assert Cluster.from_proto(cluster.to_proto()) == cluster
    assert Cluster.from_proto(cluster.to_proto().SerializeToString()) == cluster
    with pytest.raises(InputError, match="one or more"):
        Cluster.from_proto(b"")
