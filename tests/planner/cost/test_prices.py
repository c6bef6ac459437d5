import itertools
import math

import numpy as np
import pytest

from mesh import GPU, GPU_PRESETS, Cluster, InputError, ProcessMesh
from mesh.hardware import DTYPES, GENERATIONS
from planner.cost.efficiencies import KERNELS
from planner.cost.links import link_between, link_of, stack_links
from planner.cost.prices import (
    COLLECTIVES,
    attention_seconds,
    collective_seconds,
    matmul_seconds,
    streaming_seconds,
    transfer_seconds,
)

H100, A100 = GPU.preset("h100"), GPU.preset("a100-80gb")
SIZES = np.array([0, 1, 7, 64, 129, 4096, 2**20, 2**31 - 1], dtype=np.int32)
GIB = 2**30


def whole(spec, **options):
    cluster = Cluster.parse(spec, **options)
    return link_of(cluster, ProcessMesh(range(cluster.device_count)), (0,))


def assert_grows(seconds):
    assert np.isfinite(seconds).all()
    assert (seconds > 0).all()
    for axis in range(seconds.ndim):
        assert (np.diff(seconds, axis=axis) >= 0).all()


def test_every_generation_has_efficiencies():
    assert set(KERNELS) == set(GENERATIONS)


@pytest.mark.parametrize("gpu", GPU_PRESETS.values(), ids=GPU_PRESETS)
def test_kernels_grow_with_size_and_never_beat_the_data_sheet(gpu):
    batch, m, n, k = np.ix_(SIZES, SIZES, SIZES, SIZES)
    rows, keys = np.ix_(SIZES.astype(float), SIZES)
    for dtype in DTYPES:
        seconds = matmul_seconds(gpu, dtype, batch, m, n, k)
        assert_grows(seconds)
        assert (seconds >= 2.0 * batch * m * n * k / gpu.peak_flops(dtype)).all()
        seconds = attention_seconds(gpu, dtype, 512 * rows * keys, rows, 1024 * rows)
        assert_grows(seconds)
        assert (seconds >= 512 * rows * keys / gpu.peak_flops(dtype)).all()
    assert_grows(streaming_seconds(gpu, SIZES))
    assert (streaming_seconds(gpu, SIZES) >= SIZES / gpu.memory_bandwidth).all()


def test_scalars_give_floats_equal_to_the_elements_of_arrays():
    links = [whole(spec) for spec in ("1xh100", "8xh100", "3x6xa100-40gb", "2x1xl40s")]
    for price in (
        lambda size, link: matmul_seconds(H100, "bfloat16", link.ranks, size, 512, size),
        lambda size, link: attention_seconds(H100, "bfloat16", size, link.ranks, size),
        lambda size, link: streaming_seconds(H100, size / link.ranks),
        transfer_seconds,
        *(lambda size, link, kind=kind: collective_seconds(kind, size, link) for kind in COLLECTIVES),
    ):
        table = price(SIZES[:, None], stack_links(links))
        for (row, size), (column, link) in itertools.product(enumerate(SIZES.tolist()), enumerate(links)):
            assert isinstance(price(size, link), float)
            assert price(size, link) == pytest.approx(table[row, column], rel=1e-12)


def test_a_product_with_one_row_is_bound_by_reading_the_weight():
    reading = 2 * 16384**2 / H100.memory_bandwidth
    assert reading < matmul_seconds(H100, "bfloat16", 1, 1, 16384, 16384) < 1.3 * reading


def test_small_products_are_less_efficient():
    sides = np.array([128, 512, 2048, 8192])
    rates = 2.0 * sides**3 / matmul_seconds(A100, "bfloat16", 1, sides, sides, sides) / 312e12
    assert (np.diff(rates) > 0).all()
    assert rates[0] < 0.01
    assert 0.75 < rates[-1] < 0.85


def test_attention_with_few_rows_cannot_fill_the_device():
    assert attention_seconds(H100, "bfloat16", 1e11, 2048, 0) > 5 * attention_seconds(H100, "bfloat16", 1e11, 2**17, 0)


# Timings published by ai-dynamo/aiconfigurator (one node), AWS samples and Google's cluster-toolkit (two nodes).
@pytest.mark.parametrize(
    ("kind", "link", "size", "measured"),
    [
        ("all_reduce", whole("8xa100-80gb"), 2**29, 4226e-6),
        ("all_reduce", whole("8xh100"), 2**29, 2111e-6),
        ("all_gather", whole("2xh100"), 2**28, 549e-6),
        ("reduce_scatter", whole("4xa100-80gb"), 2**26, 303e-6),
        ("all_to_all", whole("8xh100"), 2**28, 764e-6),
        ("all_reduce", whole("2x8xh100"), 2**31, 9075e-6),
        ("all_gather", whole("2x8xh100", internode_gbps=1600), 2**31, 10820e-6),
    ],
)
def test_large_collectives_match_measurements(kind, link, size, measured):
    assert collective_seconds(kind, size, link) == pytest.approx(measured, rel=0.12)


@pytest.mark.parametrize("kind", COLLECTIVES)
def test_collectives_are_free_alone_and_grow_with_size_and_nodes(kind):
    assert (collective_seconds(kind, SIZES, whole("1xh100")) == 0).all()
    links = stack_links(whole(f"{2**power}x8xh100") for power in range(1, 12))
    assert_grows(collective_seconds(kind, SIZES[:, None], links))


def test_collectives_stay_physical_on_16384_devices():
    link = whole("2048x8xh100")
    assert 50e-6 < collective_seconds("all_reduce", 4, link) < 2e-3
    assert 2 * 16 * GIB / 400e9 < collective_seconds("all_reduce", 16 * GIB, link) < 4.6 * 16 * GIB / 400e9
    assert collective_seconds("all_to_all", GIB, link) > 0.999 * GIB / 50e9


def test_groups_that_share_a_network_are_slower():
    cluster = Cluster.parse("4x8xh100", internode_gbps=400)
    eight_groups = link_of(cluster, ProcessMesh([4, 8], range(32)), (0,))
    one_group = whole(cluster)
    ratio = collective_seconds("all_reduce", GIB, eight_groups) / collective_seconds("all_reduce", GIB, one_group)
    assert ratio == pytest.approx(8, rel=0.1)


def test_transfers_run_near_the_speed_of_their_link():
    cluster = Cluster("2x8xh100")
    for receivers, bandwidth in ((range(4, 8), 450e9), (range(8, 12), 50e9), (range(4), math.inf)):
        seconds = transfer_seconds(GIB, link_between(cluster, range(4), receivers))
        assert GIB / bandwidth <= seconds <= 1.25 * GIB / bandwidth


def test_unknown_names_are_refused():
    with pytest.raises(InputError, match="Did you mean 'all_reduce'"):
        collective_seconds("allreduce", 1, whole("8xh100"))
    with pytest.raises(InputError, match="no peak rate"):
        matmul_seconds(H100, "int8", 1, 1, 1, 1)
