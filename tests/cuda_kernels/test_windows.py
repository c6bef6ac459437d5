"""The kernels of convolutional models in awkward cases, against their NumPy twins in float64."""

import tracemalloc

import numpy as np
import pytest

from cuda_kernels import convolution
from cuda_kernels.cpu import windows as twin
from cuda_kernels.dtypes import BFLOAT16, FLOAT32, FLOAT64, wide
from support.op_kernels import PLACEMENTS, assert_rounds_to, exact, normal, run

GEOMETRY = {"stride": (2, 3), "padding": (3, 1), "dilation": (2, 1)}
POOL = {"window": (3, 2), "stride": (2, 2), "padding": (1, 1)}


def assert_convolutions_match(backend, dtype, placement="dense", samples=3, groups=2, channels=3, filters=2):
    x, y = normal((samples, groups, channels, 9, 8), dtype), normal((samples, groups, filters, 7, 3), dtype, 1)
    weight = normal((groups, filters, channels, 2, 3), dtype, 2)
    for name, operands, like in (
        ("conv", (x, weight), y),
        ("conv_transpose", (y, weight), x),
        ("conv_weight_backward", (y, x), weight.astype(wide(dtype))),
    ):
        found = run(backend, name, *operands, placement=placement, size=like.shape[3:], **GEOMETRY)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(convolution, "TILE_ELEMENTS", 2**30)
            expected = twin.KERNELS[name](*exact(*operands), size=like.shape[3:], **GEOMETRY)
        assert expected.shape == like.shape and expected.any() == bool(x.size and y.size)
        assert_rounds_to(found, expected, like.dtype)


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
@pytest.mark.parametrize(("tile", "placement"), list(zip([1, 400, 2000], PLACEMENTS, strict=True)))
def test_convolution_in_tiles(backend, dtype, tile, placement, monkeypatch):
    monkeypatch.setattr(convolution, "TILE_ELEMENTS", tile)
    assert_convolutions_match(backend, dtype, placement)


@pytest.mark.parametrize("length", [0, 1])
@pytest.mark.parametrize("axis", ["samples", "groups", "channels", "filters"])
def test_convolution_of_thin_and_empty_shards(backend, axis, length):
    assert_convolutions_match(backend, FLOAT32, **{axis: length})


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
@pytest.mark.parametrize("planes", [0, 2])
def test_pooling_over_the_edge_with_ties_and_special_values(backend, dtype, planes):
    x, grad = np.round(normal((planes, 36, 32), dtype)), normal((planes, 19, 17), dtype, 1)
    for padded in (False, True):
        settings = {"count_include_pad": padded, "divisor": 0, **POOL}
        for name, given, like in (("avg_pool", x, grad), ("avg_pool_backward", grad, x)):
            found = run(backend, name, given, placement="strided", size=like.shape[1:], **settings)
            assert_rounds_to(found, twin.KERNELS[name](*exact(given), size=like.shape[1:], **settings), dtype)
    x[:, :4, :4], x[:, 9, 9] = -np.inf, np.nan
    settings = {"dilation": (1, 1), **POOL}
    largest, positions = twin.max_pool(*exact(x), size=grad.shape[1:], **settings)
    found = run(backend, "max_pool", x, placement="strided", size=grad.shape[1:], **settings)
    np.testing.assert_array_equal(exact(*found), [largest, positions])
    assert (positions >= 0).all() and np.isnan(largest).sum() == 2 * planes
    dx = run(backend, "max_pool_backward", grad, positions, size=x.shape[1:], **settings)
    assert_rounds_to(dx, twin.max_pool_backward(*exact(grad), positions, size=x.shape[1:], **settings), dtype)


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
@pytest.mark.parametrize("shape", [(3, 5, 7), (300, 2, 1), (5, 1, 4001), (0, 3, 7), (2, 0, 7), (2, 3, 0), (3, 2, 40)])
def test_channel_sums(backend, shape, dtype):
    a, b = normal(shape, dtype), normal(shape, dtype, 1)
    left, right = exact(a, b)
    for found, terms in zip(
        run(backend, "channel_sums", a, b, placement="unaligned"), (left, left * right), strict=True
    ):
        assert_rounds_to(found, terms.sum((0, 2)), FLOAT64)


@pytest.mark.parametrize("name", ["conv", "conv_transpose", "conv_weight_backward"])
def test_convolution_needs_two_tiles_of_memory_at_most(name, monkeypatch):
    monkeypatch.setattr(convolution, "TILE_ELEMENTS", 50_000)
    x, weight = normal((2, 1, 8, 96, 64), FLOAT32), normal((1, 8, 8, 3, 3), FLOAT32)
    other, size = (x, (3, 3)) if name == "conv_weight_backward" else (weight, (96, 64))
    tracemalloc.start()
    result = twin.KERNELS[name](x, other, size=size, stride=(1, 1), padding=(1, 1), dilation=(1, 1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - result.nbytes < 2 * 4 * convolution.TILE_ELEMENTS < 9 * x.nbytes / 8
