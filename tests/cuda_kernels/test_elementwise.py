import math

import numpy as np
import pytest
from scipy import special

from cuda_kernels.cpu.blocks import BLOCK_ELEMENTS, blocks
from cuda_kernels.cpu.erf import erf
from cuda_kernels.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT64
from cuda_kernels.gpu.formula import translate
from cuda_kernels.gpu.walk import Walk
from support.op_kernels import PLACEMENTS, assert_rounds_to, exact, normal, run

SPECIAL = np.array([0.0, 1.0, -1.0, 2.5, -2.5, 7.0, np.inf, -np.inf, np.nan])


def evaluate(backend, formula, operands, dtypes, placement="dense"):
    shape = np.broadcast_shapes(*(np.shape(x) for x in operands))
    return run(backend, "elementwise", *operands, placement=placement, formula=formula, dtypes=dtypes, shape=shape)


def check_all(results, expected, dtypes):
    for result, reference, dtype in zip(results, expected, dtypes, strict=True):
        assert_rounds_to(result, np.broadcast_to(reference, result.shape), dtype)


def functions(m, x, y):
    positive = m.abs(x) + 0.5
    return (
        *(f(x) for f in (m.exp, m.expm1, m.tanh, m.sin, m.cos, m.erf, m.sigmoid, m.sign, m.floor)),
        *(f(positive) for f in (m.log, m.log1p, m.sqrt)),
        *(m.pow(positive, y), m.pow(x, 2), m.pow(x, 3.0), m.pow(2, x), 1 / positive, 1 - x, -x * y + m.sqrt(2)),
    )


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64, BFLOAT16, FLOAT16], ids=str)
def test_functions_match_float64(backend, dtype):
    operands = normal(333, dtype), normal(333, dtype, seed=1)
    x, y = exact(*operands)
    positive = abs(x) + 0.5
    expected = (
        *(f(x) for f in (np.exp, np.expm1, np.tanh, np.sin, np.cos, special.erf, special.expit, np.sign, np.floor)),
        *(f(positive) for f in (np.log, np.log1p, np.sqrt)),
        *(positive**y, x**2, x**3, 2**x, 1 / positive, 1 - x, math.sqrt(2) - x * y),
    )
    dtypes = (dtype,) * len(expected)
    check_all(evaluate(backend, functions, operands, dtypes), expected, dtypes)


def edges(m, x, y):
    return (
        *(m.maximum(x, y), m.minimum(x, y), x // y, x % y, 3 // y, -3 % y, m.sign(x), m.sigmoid(x * 100), m.erf(x)),
        *(m.where(x < y, -math.inf, x), m.where(x >= y, math.nan, 2), (x > 0) * y, x == y, x != y, ~(x <= y) | (x > 2)),
    )


def test_infinities_and_nan_behave_as_in_numpy(backend):
    x, y = SPECIAL[:, None], SPECIAL[None]
    with np.errstate(all="ignore"):
        expected = (
            *(np.maximum(x, y), np.minimum(x, y), x // y, x % y, 3 // y, -3 % y, np.sign(x), special.expit(x * 100)),
            *(special.erf(x), np.where(x < y, -np.inf, x), np.where(x >= y, np.nan, 2), (x > 0) * y),
            *(x == y, x != y, ~(x <= y) | (x > 2)),
        )
    dtypes = (FLOAT32,) * 12 + (BOOL,) * 3
    check_all(evaluate(backend, edges, (x.astype(FLOAT32), y.astype(FLOAT32)), dtypes), expected, dtypes)


def integers(m, a, b, flag):
    exactly = a * b + 2**60, a // b, a % b, m.abs(-a), m.maximum(a, b), m.pow(b, m.abs(b)), m.where(flag, a, -1)
    return *exactly, m.floor(a) - flag, a / 4, m.real(a) * flag, flag & (a > b), a, m.real(a) / 2, b + 0.5


def test_integers_are_exact_and_results_are_cast_as_by_astype(backend):
    operands = np.arange(-7, 8, dtype=np.int8)[:, None] * 18, np.arange(-3, 4, dtype=np.int32)[None], np.array(True)
    a, b = operands[0].astype(INT64), operands[1].astype(INT64)
    with np.errstate(all="ignore"):
        exactly = a * b + 2**60, a // b, a % b, abs(a), np.maximum(a, b), b ** abs(b), a, a - 1
    expected = *exactly, a / 4, a * 1.0, a > b, a.astype(np.uint8), a // 2, (b + 0.5).astype(np.int16)
    dtypes = (INT64,) * 8 + (FLOAT32, BFLOAT16, BOOL, *map(np.dtype, ("uint8", "int32", "int16")))
    check_all(evaluate(backend, integers, operands, dtypes), expected, dtypes)


def test_negative_powers_of_integers_round_toward_zero(backend):
    operands = np.array([3, 2, 1, -1, -1, -3]), np.array([-1, -2, -3, -3, -2, 3])
    (result,) = evaluate(backend, lambda m, a, b: m.pow(a, b), operands, (INT64,))
    assert_rounds_to(result, [0, 0, 1, -1, 1, -27], INT64)


def affine(m, x, y):
    return x * y + x


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((3, 5, 16), (3, 5, 16)),
        ((3, 5, 16), (1, 1, 16)),
        ((3, 5, 16), (3, 1, 16)),
        ((3, 5, 16), (3, 5, 1)),
        ((3, 5, 16), ()),
        ((5, 7), (1, 7)),
        ((2, 1, 3, 1), (1, 4, 1, 5)),
        ((3, 20000), (1, 20000)),
        ((2, 40001), (2, 1)),
        ((), ()),
        ((1, 1), (1, 1)),
        ((0, 8), (1, 8)),
        ((3, 0), ()),
    ],
    ids=str,
)
def test_broadcasting_with_mixed_types(backend, first, second, placement):
    operands = normal(first, BFLOAT16), normal(second, FLOAT32, seed=1)
    (result,) = evaluate(backend, affine, operands, (BFLOAT16,), placement)
    assert_rounds_to(result, affine(None, *exact(*operands)), BFLOAT16)


def test_transposed_and_reversed_views(backend):
    x, y = normal((16, 8), BFLOAT16), normal((8, 16), FLOAT32, seed=1)
    views = backend.from_host(x).T, backend.from_host(y)[::-1, ::-1]
    (result,) = backend.kernels["elementwise"](*views, formula=affine, dtypes=(BFLOAT16,), shape=(8, 16))
    assert_rounds_to(backend.to_host(result), affine(None, *exact(x.T, y[::-1, ::-1])), BFLOAT16)


def test_a_float64_result_makes_the_arithmetic_float64(backend):
    x = normal(9, FLOAT32)
    assert_rounds_to(evaluate(backend, affine, (x, x), (FLOAT64,))[0], affine(None, *exact(x, x)), FLOAT64)


def test_a_formula_without_operands_fills(backend):
    results = run(backend, "elementwise", formula=lambda m: (0.25, -3), dtypes=(FLOAT16, INT64), shape=(2, 3))
    check_all(results, (0.25, -3), (FLOAT16, INT64))


def test_a_formula_cannot_branch_on_a_value():
    with pytest.raises(TypeError, match="m.where"):
        translate(lambda m, x: x if x > 0 else 1, [("x", FLOAT32)])


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_erf_is_within_two_roundings(dtype):
    x = np.concatenate([np.linspace(-7, 7, 20001), np.logspace(-30, 0, 100)]).astype(dtype)
    np.testing.assert_allclose(erf(x), [math.erf(value) for value in x], rtol=2 * np.finfo(dtype).eps)


@pytest.mark.parametrize("shape", [(), (5,), (100001,), (3, 50000), (700, 3, 100), (2, 3, 0)], ids=str)
def test_blocks_are_small_and_tile_the_shape(shape):
    visits = np.zeros(shape, int)
    for block in blocks(shape):
        assert visits[block].size <= BLOCK_ELEMENTS
        visits[block] += 1
    assert (visits == 1).all()


def test_a_walk_merges_the_axes_that_every_array_steps_through_evenly():
    assert Walk.over((4, 1, 5, 8), [(40, 40, 8, 1), (0, 0, 0, 1)]) == Walk((20, 8), ((8, 1), (0, 1)))
