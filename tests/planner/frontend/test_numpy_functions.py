"""Every NumPy function that can be traced gives NumPy's value and dtype, and the right gradient."""

import itertools
import operator

import ml_dtypes
import numpy as np
import pytest
import scipy.special

from planner.frontend.arrays import HANDLERS
from planner.frontend.tracing import Spec, trace
from support.running import run_unsharded
from support.tracing import check_function, random_arrays

TABLE, MATRIX = random_arrays((3, 4), (4, 5), seed=7)
MASK = np.array([True, False, True, True])
IDS = np.array([[0, 2, -1], [1, -3, 2]])

# Functions of x[2, 3, 4], y[3, 4] and ids[2, 3], which lie in -3..2.
CASES = {
    "arithmetic": lambda x, y, i: (x + y) * (x - 2) / (3 + y * y) - (-x) + (+y) + 1 / (x * x + 1),
    "constants on either side": lambda x, y, i: (TABLE - x) * (x / TABLE) + [1, 2, 3, 4] * y + np.float64(2) * x,
    "division with remainder": lambda x, y, i: x // y + x % y + i[..., None] // 2 + i[..., None] % 2,
    "powers": lambda x, y, i: x**2 + x**3 + abs(x) ** y + 2.0**x + (x * x) ** -0.5 + np.float_power(abs(y), 1.5),
    "integer powers": lambda x, y, i: i**3 + i**2 + abs(i) * np.sign(i),
    "true division of integers": lambda x, y, i: i / 2 + np.exp(i) + (i > 0) / (i > -9),
    "extremes of two": lambda x, y, i: np.maximum(x, y) * np.minimum(x, 0.3) + np.minimum(y, x),
    "roots and logarithms": lambda x, y, i: sum(f(np.fabs(x)) for f in (np.sqrt, np.log, np.log1p, np.log2, np.log10)),
    "exponentials": lambda x, y, i: sum(f(x) for f in (np.exp, np.expm1, np.exp2, np.sinh, np.cosh, np.tanh)),
    "angles": lambda x, y, i: np.sin(x) + np.cos(y) + np.tan(x) + np.hypot(x, y) + np.arctanh(np.sin(x)),
    "rounding": lambda x, y, i: x * sum(f(3 * y) for f in (np.floor, np.ceil, np.trunc, np.rint, np.sign)),
    "halves round to even": lambda x, y, i: np.rint(i + 0.5) + np.round(x[..., 0], 1) + np.round(i),
    "others of one operand": lambda x, y, i: np.reciprocal(x) + np.square(y) + np.conjugate(x) + np.copy(x),
    "SciPy's activations": lambda x, y, i: scipy.special.erf(x) * scipy.special.expit(y),
    "result_type": lambda x, y, i: i.astype(np.result_type(x, np.float32)),
    "logaddexp": lambda x, y, i: np.logaddexp(x, y) + np.logaddexp(0, 1000 * x) / 1000 + np.logaddexp(x, x),
    "comparisons": lambda x, y, i: np.stack([x < y, x <= 0, x > y, x >= TABLE, x == x, x != y]),
    "logic": lambda x, y, i: np.stack([(i > 0) & (i < 2), (i > 0) | (i < -1), ~(i > 0), (i > 0) ^ (i > 1)]),
    "logic on numbers": lambda x, y, i: np.logical_and(i, x[..., 0]) * 1 + np.logical_not(i) + np.logical_xor(i, 1),
    "special values": lambda x, y, i: np.stack(
        [f(x + np.array([0, np.inf, -np.inf, np.nan])) for f in (np.isnan, np.isinf, np.isfinite)]
    ),
    "where": lambda x, y, i: np.where(x > 0, x, y) + np.where(MASK, 0, x) + np.where(i[..., None], 1.5, -2),
    "clip": lambda x, y, i: np.clip(x, -0.5, y) + x.clip(min=0) + np.clip(y, None, 0.1),
    "astype": lambda x, y, i: (3 * x).astype(int) * x + np.astype(i, float)[..., None] + x.astype(bool),
    "like": lambda x, y, i: np.zeros_like(x) + np.ones_like(y) * x + np.full_like(i, 2.7)[..., None],
    "full of a traced value": lambda x, y, i: np.full_like(x, y.sum(), shape=(2, 2)),
    "sums": lambda x, y, i: x.sum(1, keepdims=True) + np.sum(x, axis=(0, -1))[:, None] + y.sum() + x.sum(()),
    "sums of integers": lambda x, y, i: i.astype(np.int8).sum(0) + (i > 0).sum() + np.count_nonzero(i, axis=0),
    "means": lambda x, y, i: x.mean(0) + np.mean(y) + i.mean() + np.average(x, 2, weights=abs(y[0]))[0, :, None],
    "spreads": lambda x, y, i: x.var(-1) + np.std(x, axis=2, ddof=1) + y.std() + np.var(i),
    "extremes": lambda x, y, i: x.max(0) + np.amin(x, axis=(0, 2))[:, None] + y.min() + np.amax(i),
    "tied extremes": lambda x, y, i: np.stack([x, x]).max(0) + np.maximum(y, y),
    "positions of extremes": lambda x, y, i: x.argmax(-1) + np.argmin(x) + i.argmax(1, keepdims=True),
    "any and all": lambda x, y, i: np.stack([(x > 1).any(1), np.all(x > -1, axis=1), x[:, 0] > i.all()]),
    "norms": lambda x, y, i: sum(np.linalg.norm(x, order, -1) for order in (None, 1, 2, 3, np.inf, -np.inf)),
    "matrix norms": lambda x, y, i: np.linalg.norm(x) + np.linalg.norm(y, "fro") + np.linalg.norm(0 * y),
    "cumsum": lambda x, y, i: x.cumsum(1) + np.cumsum(y).reshape(3, 4) + np.diff(x, 2).sum(),
    "positions from a mask": lambda x, y, i: np.cumsum(i > 0, axis=1) - 1 + i.cumsum(0),
    "matmul": lambda x, y, i: x @ y.T @ y @ MATRIX + (TABLE.T @ x @ MATRIX)[:, :3],
    "batched matmul": lambda x, y, i: np.matmul(x[:, None], x.mT[None]) + np.linalg.matmul(x, np.matrix_transpose(y)),
    "matmul with vectors": lambda x, y, i: (x @ y[0]).sum() + y[:, 0] @ x + y[0] @ y[1],
    "integer matmul": lambda x, y, i: (i * 40_001) @ (i.T * 50_003),
    "dot": lambda x, y, i: np.dot(y.T, x) + x.dot(y[0]).sum() + np.dot(2.0, y.sum()) + np.vdot(y, x[0]),
    "inner and outer": lambda x, y, i: np.inner(x, y).sum() * np.outer(y, x[0, 0]) + np.vecdot(x, y, axis=-2)[0],
    "tensordot": lambda x, y, i: (
        np.tensordot(x, y) + np.tensordot(y, x, ([1, 0], [2, 1])) + np.tensordot(y, x, 0).max()
    ),
    "einsum": lambda x, y, i: np.einsum("bij,kj->kbi", x, y),
    "einsum with an implicit output": lambda x, y, i: np.einsum("cZj,aj", x, y),
    "einsum with an ellipsis": lambda x, y, i: np.einsum("i...j, ...j -> ...i", x, y[:1]),
    "einsum of four": lambda x, y, i: np.einsum("ab,cd,ebd,ec->a", y.T, y, x, x[..., 0], optimize=True),
    "einsum of one": lambda x, y, i: np.einsum("ijk->ki", x) + np.einsum("ii", y @ y.T) + np.einsum("ba", x[:, 0]),
    "einsum with lone letters": lambda x, y, i: np.einsum("bij,kl->bk", x, y) + np.einsum("bij,ij->bi", x, y[:, :1]),
    "diagonals": lambda x, y, i: np.diagonal(x, 1, 1, 2) + np.trace(y) + np.diag(np.diag(y))[:2] + x.trace(-1).sum(),
    "triangles": lambda x, y, i: np.tril(x) + np.triu(y, 1) + np.tril(y[0], -1)[:3] + np.triu(x > 0),
    "reshape": lambda x, y, i: x.reshape(6, -1) * np.reshape(x, (6, 4)) + y.flatten()[:4] + np.ravel(y.T)[-4:],
    "crossed reshapes": lambda x, y, i: x.reshape(3, 2, 4).sum(1) * y.reshape(4, 3).T + x.reshape(4, 6).T[::2],
    "a tensor crossed with itself": lambda x, y, i: x.reshape(4, 6).T.ravel() * x.ravel() + x.T.ravel(),
    "transposes": lambda x, y, i: x.transpose(2, 0, 1) * np.moveaxis(x, -1, 0) + np.swapaxes(x.T, 1, 2),
    "axes of size 1": lambda x, y, i: np.expand_dims(x, (0, 3)).squeeze(0) + np.squeeze(y[None, :1]),
    "at least": lambda x, y, i: np.atleast_2d(y[0]) + np.atleast_1d(x.sum()) + np.size(x) + np.ndim(y) + np.shape(x)[0],
    "broadcast": lambda x, y, i: np.broadcast_to(y[:, :1], (5, 3, 2)),
    "repeat": lambda x, y, i: np.repeat(x, 2, axis=1) + np.repeat(y, [1, 3, 2], 0) + y.repeat(2).reshape(6, 4),
    "tile": lambda x, y, i: np.tile(y, (2, 1, 2)) + np.tile(x, 2),
    "concatenate": lambda x, y, i: np.concatenate([x, TABLE[None], y[None], np.ones((0, 3, 4))]),
    "concatenate across types": lambda x, y, i: np.concatenate([x, i[..., None]], axis=-1),
    "concatenate flat": lambda x, y, i: np.concatenate([x, y], axis=None) + np.hstack([y.ravel()] * 3),
    "stack": lambda x, y, i: np.stack([y, x[0], TABLE], axis=-1).reshape(9, 4) + np.vstack([y, y, y]),
    "split": lambda x, y, i: operator.mul(*np.split(x, 2, axis=-1)) + np.split(y, [1, 3], 1)[1],
    "split unevenly": lambda x, y, i: np.array_split(x, 3, 2)[0] + np.unstack(y, axis=1)[2][:, None],
    "flip and roll": lambda x, y, i: np.flip(x) + np.flip(y, 0) + np.roll(x, (1, -1), (1, 2)) + np.roll(y, 5),
    "pad": lambda x, y, i: np.pad(x, ((0, 0), (1, 2), (0, 1)), constant_values=0.5) + np.pad(y, 1).sum(),
    "pad from the edges": lambda x, y, i: sum(np.pad(y, 2, mode) for mode in ("edge", "reflect", "symmetric", "wrap")),
    "iteration": lambda x, y, i: sum(row * len(x) for row in x),
    "look-up": lambda x, y, i: y[i] + x[0][IDS] + np.take(y, i, axis=0) + np.take(x, i)[..., None],
    "look-up in a constant": lambda x, y, i: np.take(np.broadcast_to(y[:1], (3, 4)) * TABLE, i.astype(np.int32), 0),
    "one from each row": lambda x, y, i: y[np.arange(3), i[0]] + x[np.arange(2)[:, None], np.arange(3), i],
    "last of each row": lambda x, y, i: x[np.arange(2), i[:, 0]],
    "several traced indices": lambda x, y, i: y[i, i[::-1]] + x[i % 2, :, i].sum(-1),
    "take along an axis": lambda x, y, i: (
        np.take_along_axis(x, i[..., None], -1) + np.take_along_axis(x, i[..., None], 1)
    ),
    "take several along an axis": lambda x, y, i: np.take_along_axis(y, i.T, 1) + np.take_along_axis(y, IDS.T, axis=1),
}


@pytest.mark.parametrize("name", CASES)
def test_a_function_matches_numpy(name):
    check_function(CASES[name], random_arrays((2, 3, 4), (3, 4)), [IDS])


def test_the_cases_call_every_function_that_is_offered(monkeypatch):
    called = set()
    for function, handler in HANDLERS.items():

        def spy(*args, _handler=handler, **kwargs):
            called.add(_handler)
            return _handler(*args, **kwargs)

        monkeypatch.setitem(HANDLERS, function, spy)
    for case in CASES.values():
        trace(lambda params, ids, case=case: case(*params, ids), random_arrays((2, 3, 4), (3, 4)), IDS)
    monkeypatch.undo()
    assert {function for function, handler in HANDLERS.items() if handler not in called} == {operator.setitem}


def random_index(rng):
    entries = [
        *(0, -1, np.int64(1), None, Ellipsis, slice(None), slice(None), slice(1, None), slice(None, None, -1)),
        *(slice(-1, 0, -2), slice(2, 4), slice(0, 4, 3), [-2], [1, 0], np.array([[0], [-1]]), np.arange(4), MASK),
    ]
    return tuple(entries[choice] for choice in rng.integers(len(entries), size=rng.integers(1, 5)))


def test_random_indices_match_numpy():
    rng = np.random.default_rng(0)
    x, cases = np.arange(4.0**4).reshape(4, 4, 4, 4), []
    while len(cases) < 400:
        index = random_index(rng)
        try:
            cases.append((index, x[index]))
        except IndexError:
            continue
    outputs, _ = run_unsharded(trace(lambda x, _: [x[None], *(x[index] for index, _ in cases)], x, {}), x, {})
    for place, (index, expected) in enumerate(cases, 1):
        np.testing.assert_array_equal(outputs[f"output.{place}"], expected, strict=True, err_msg=str(index))


def test_random_chains_of_views_match_numpy():
    def chain(x, seed):
        rng = np.random.default_rng(seed)
        for _ in range(4):
            primes = rng.permutation([2, 2, 2, 3, 3, 1])
            x = x.reshape([np.prod(part) for part in np.split(primes, np.sort(rng.integers(7, size=2)))])
            y = x.transpose(rng.permutation(3))
            x = y + x.reshape(y.shape) if rng.random() < 0.5 else y
        return x

    for seed in range(40):
        check_function(lambda x, seed=seed: chain(x, seed), random_arrays((6, 12)))


DTYPES = ["bool", "uint8", "int32", "int64", "float16", "float32", "float64"]
PROMOTING = [np.add, np.divide, np.maximum, np.less, lambda a, b: np.where(a > 0, a, b)]


def dtypes_of(function, *dtypes):
    graph = trace(lambda _, batch: function(*batch), {}, [Spec((2, 2), dtype) for dtype in dtypes])
    return [graph.tensors[operand.tensor].dtype for operand in graph.outputs.values()]


@pytest.mark.parametrize("dtype", DTYPES)
def test_promotion_is_numpys(dtype):
    def results(a, *others):
        numbers = (2, 0.5, True, np.float32(2), np.int64(2))
        return [
            *(function(a, b) for function, b in itertools.product(PROMOTING, (*others, *numbers))),
            *(function([a, b]) for function, b in itertools.product((np.stack, lambda pair: np.dot(*pair)), others)),
            *(np.exp(a), a**2, a.sum(0), a.mean(0), a.var(0), a.max(0), a.cumsum(0), np.tril(a), np.pad(a, 1)),
        ]

    expected = results(*(np.ones((2, 2), one) for one in (dtype, *DTYPES)))
    assert dtypes_of(results, dtype, *DTYPES) == [one.dtype for one in expected]


def test_bfloat16_promotes_as_float16_does():
    bfloat16 = np.dtype(ml_dtypes.bfloat16)
    found = dtypes_of(lambda a, b, c: [a * 0.5, a @ a, a.mean(0), a + b, a + c], bfloat16, "float16", "float32")
    assert found == [bfloat16, bfloat16, bfloat16, np.float32, np.float32]
