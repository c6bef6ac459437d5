import numpy as np
import pytest

from cuda_kernels.cpu.random import drop_threshold, is_kept, random_bits, random_key
from cuda_kernels.dtypes import BFLOAT16, FLOAT32, FLOAT64
from support.op_kernels import PLACEMENTS, assert_rounds_to, exact, normal, run

SEED = np.array([-5, 3], np.int64)
SALT = 2**63 + 11
SAMPLE = np.arange(2**18)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(
    ("shape", "dtype", "spans"),
    [
        ((6, 32), BFLOAT16, ((0, 6, 32), (0, 32, 1))),
        ((6, 32), BFLOAT16, ((2, 6, 1000), (1, 2, 99), (3, 16, 1))),
        ((3, 40001), FLOAT32, ((1, 3, 50000), (7, 40001, 1))),
        ((5, 8), FLOAT32, ((1, 5, 1), (2, 8, 9))),
        ((64,), BFLOAT16, ((2**32 - 29, 64, 1),)),
        ((3, 7), FLOAT32, ((5, 3, 2**35), (0, 7, 1))),
        ((), FLOAT64, ()),
        ((0, 32), BFLOAT16, ((6, 0, 32), (0, 32, 1))),
    ],
    ids=str,
)
def test_the_mask_is_the_hash_of_the_global_index(backend, shape, dtype, spans, placement):
    x = normal(shape, dtype)
    box = np.indices([count for _, count, _ in spans])
    indices = sum((start + i) * stride for i, (start, _, stride) in zip(box, spans, strict=True))
    kept = is_kept(random_key(SEED, SALT), np.reshape(indices, -1), drop_threshold(0.3)).reshape(shape)
    result = run(backend, "dropout", x, SEED, placement=placement, rate=0.3, salt=SALT, spans=spans)
    assert_rounds_to(result, exact(x)[0] * kept / 0.7, dtype)


def test_shards_draw_their_parts_of_the_whole_mask(backend):
    x = normal((9, 31), FLOAT32)
    whole = run(backend, "dropout", x, SEED, rate=0.5, salt=1, spans=((0, 9, 31), (0, 31, 1)))
    shard = run(backend, "dropout", x[4:7, 16:], SEED, rate=0.5, salt=1, spans=((4, 3, 31), (16, 15, 1)))
    np.testing.assert_array_equal(shard, whole[4:7, 16:])
    assert 0.4 < (whole == 0).mean() < 0.6


def test_rate_zero_keeps_everything(backend):
    x = normal(999, FLOAT32)
    np.testing.assert_array_equal(run(backend, "dropout", x, SEED, rate=0.0, salt=1, spans=((0, 999, 1),)), x)


def assert_frequency(events, probability):
    assert abs(events.mean() - probability) < 5 * (probability * (1 - probability) / events.size) ** 0.5


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.99])
def test_the_share_dropped_is_the_rate(rate):
    assert_frequency(~is_kept(random_key(SEED, 0), SAMPLE, drop_threshold(rate)), rate)


def test_masks_at_any_distance_are_uncorrelated():
    key = random_key(SEED, 0)
    mask = is_kept(key, SAMPLE, 2**31)
    for distance in [3, 768, 50257, *(2**bit for bit in range(40))]:
        assert_frequency(mask == is_kept(key, SAMPLE + distance, 2**31), 0.5)


def test_the_seed_the_step_and_the_op_each_give_an_independent_stream():
    def stream(seed, step, salt):
        return random_bits(random_key(np.array([seed, step]), salt), SAMPLE)

    for other in (2, 2, 3), (1, 3, 3), (1, 2, 4), (2, 1, 3), (1, 3, 2):
        assert_frequency((stream(1, 2, 3) ^ stream(*other)) >> 31, 0.5)
