import tracemalloc
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from cuda_kernels import launch
from cuda_kernels.cpu import attention as twin
from cuda_kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from cuda_kernels.gpu import tiled_attention
from mesh.errors import InputError
from support.dense import SEED, AttentionCase, assert_close, attention_reference, check_attention
from support.emulator import emulated_backends

PLAIN = {
    "one element": AttentionCase(queries=1, keys=1, group=1),
    "causal, several tiles": AttentionCase(queries=150, keys=150, group=1),
    "grouped heads": AttentionCase(batch=2, heads=2, group=3, queries=19, keys=19),
    "every key visible": AttentionCase(causal=False, queries=20, keys=131),
    "window": AttentionCase(queries=140, keys=140, group=1, window=9),
    "window without causal": AttentionCase(causal=False, queries=80, keys=100, group=1, window=5, offset=30),
    "middle of a sequence": AttentionCase(queries=33, keys=140, offset=70),
    "window past the last key": AttentionCase(queries=40, keys=30, offset=10, window=4),
    "no key in any window": AttentionCase(queries=5, keys=30, offset=200, window=4),
    "odd widths": AttentionCase(width=5, value_width=11),
}
EXTRAS = {
    "padding of whole tiles": AttentionCase(causal=False, queries=9, keys=330, masked=True),
    "padding": AttentionCase(batch=2, queries=70, keys=70, group=1, masked=True),
    "dropout": AttentionCase(batch=2, heads=2, queries=21, keys=21, rate=0.25),
    "everything": AttentionCase(batch=2, queries=40, keys=90, offset=45, window=50, masked=True, rate=0.1),
}
CASES = PLAIN | EXTRAS


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(backend, name, dtype):
    check_attention(backend, CASES[name], dtype)


@pytest.mark.parametrize("dtype", [FLOAT64, FLOAT16], ids=str)
def test_other_types_with_dropout_indices_across_2_to_the_32(backend, dtype):
    check_attention(backend, replace(CASES["everything"], first_sample=2**32 // (85 * 2 * 90) - 1), dtype)


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
@pytest.mark.parametrize("shape", [(2, 2, 2, 70, 90), (1, 2, 1, 1, 90), (2, 1, 2, 70, 1)], ids=str)
def test_a_bias_under_a_cap_with_everything_else(backend, shape, dtype):
    case = replace(CASES["everything"], heads=2, queries=70, offset=15, softcap=1.5)
    check_attention(backend, case, dtype, bias=np.random.default_rng(1).standard_normal(shape, np.float32))


def test_a_cap_alone(backend):
    check_attention(backend, replace(CASES["causal, several tiles"], softcap=0.5), BFLOAT16)


@pytest.mark.parametrize("empty", ["batch", "queries", "keys", "heads"])
def test_a_bias_with_empty_shards(backend, empty):
    check_attention(backend, AttentionCase(**{empty: 0}), FLOAT32, bias=np.ones((1,) * 5, np.float32))


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min])
def test_a_row_that_a_bias_masks_wholly_gives_zeros_or_the_mean_as_in_pytorch(backend, hidden):
    visible = np.tri(37, 37, -3, bool)
    bias = np.where(visible, 0, hidden).astype(np.float32).reshape(1, 1, 1, 37, 37)
    check_attention(backend, AttentionCase(causal=False), FLOAT32, bias=bias)


def test_16_bit_types_without_tensor_cores(backend, monkeypatch):
    def as_for_volta(file, name, *template):
        return launch.generated_kernel(f'#define WITHOUT_TENSOR_CORES\n#include "{file}"', name, *template)

    monkeypatch.setattr(launch, "kernel", as_for_volta)
    check_attention(backend, CASES["everything"], FLOAT16)


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_widest_heads(backend, dtype):
    check_attention(backend, AttentionCase(group=1, width=256, value_width=200), dtype)


@pytest.mark.parametrize("empty", ["batch", "queries", "keys", "heads", "group", "width", "value_width"])
def test_empty_shards(backend, empty):
    check_attention(backend, replace(CASES["everything"], **{empty: 0}), FLOAT32)


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_views_of_a_fused_tensor(backend, dtype):
    def place(grad, q, k, v):
        fused = backend.from_host(np.concatenate([q, k[:, :, :, None], v[:, :, :, None]], axis=3))
        return backend.from_host(grad), fused[:, :, :, :-2], fused[:, :, :, -2], fused[:, :, :, -1]

    check_attention(backend, CASES["grouped heads"], dtype, place)


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_transposed_reversed_and_misaligned_views(backend, dtype):
    def place(grad, q, k, v):
        padded = np.concatenate([k[..., :1], k, k[..., :7]], axis=-1)
        return (
            backend.from_host(grad.T).T,
            backend.from_host(q[:, ::-1])[:, ::-1],
            backend.from_host(padded)[..., 1:-7],
            backend.from_host(v.swapaxes(1, 2)).swapaxes(1, 2),
        )

    check_attention(backend, CASES["grouped heads"], dtype, place)


def test_large_scores_do_not_overflow(backend):
    case = AttentionCase()
    grad, q, k, v, _ = case.draw(FLOAT64)
    attributes = case.attributes | {"scale": -300.0}
    out, _ = backend.kernels["attention"](*map(backend.from_host, (q, k, v, SEED)), **attributes)
    assert_close(backend.to_host(out), attention_reference(grad, q, k, v, None, **attributes)[0], FLOAT64)


def test_heads_too_wide_for_cuda_are_refused():
    (backend,) = emulated_backends(1)
    with pytest.raises(InputError, match="up to 256 wide"):
        check_attention(backend, AttentionCase(width=257), FLOAT32)


@pytest.mark.parametrize(("architecture", "kibibytes"), [(70, 96), (80, 163), (89, 99), (90, 227)])
@pytest.mark.parametrize("kernel", ["attention", "query_gradients", "key_gradients"])
def test_tiles_fit_each_architecture(kernel, architecture, kibibytes):
    for dtype, width in product([FLOAT32, BFLOAT16], range(16, 257, 16)):
        assert tiled_attention.fit_tiling(kernel, dtype, width, architecture)[1] <= 1024 * kibibytes
    with pytest.raises(InputError, match="too little shared memory"):
        tiled_attention.fit_tiling(kernel, FLOAT64, 256, 75)


def test_the_reference_gradients_match_finite_differences():
    case = CASES["everything"]
    grad, *inputs, mask = case.draw(FLOAT64)
    gradients = attention_reference(grad, *inputs, mask, **case.attributes)[2:]
    for which, gradient in enumerate(gradients):
        step = 1e-6 * np.random.default_rng(which).standard_normal(gradient.shape)
        moved = ([x + sign * step if i == which else x for i, x in enumerate(inputs)] for sign in (1, -1))
        above, below = (np.vdot(grad, attention_reference(grad, *x, mask, **case.attributes)[0]) for x in moved)
        assert (above - below) / 2 == pytest.approx(np.vdot(gradient, step), rel=1e-6)


def test_numpy_never_stores_the_scores():
    case = AttentionCase(queries=2048, keys=2048, heads=3, group=1, width=4, value_width=4)
    grad, q, k, v, _ = case.draw(FLOAT32)
    tracemalloc.start()
    forward = twin.attention(q, k, v, SEED, **case.attributes)
    twin.attention_backward(grad, q, k, v, *forward, SEED, **case.attributes)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2048 * 2048 * 4 / 2
