"""The server kernels. The reference values were made by the CPU operators of MindSpore 2.10.0."""

import numpy as np
import pytest

from cuda_kernels import EmbeddingLookupKernel, FtrlKernel, LazyAdamKernel, MomentumKernel, SparseAdamKernel
from mesh.errors import InputError
from support.table_optimizers import adam, ftrl

WEIGHTS = [[0.27, -0.46], [-0.92, -0.97], [0.63, 0.83], [0.21, 0.46]]
SIGNED = [[0.09, 0.87], [0.63, -0.99], [0.71, -0.93], [0.46, -0.65]]
POSITIVE = [[0.83000004, 0.18], [0.5, 0.25], [1.04, 0.85], [0.44, 0.39]]
GRADIENT, INDICES = [[0.23, -0.23], [0.99, 0.96], [0.37, 0.3]], [2, 0, 2]
# The kernel, its settings, its two states before the step, and the weights and states after it.
REFERENCE = {
    "sparse-adam": (
        SparseAdamKernel,
        {"lr": 0.01, "step": 2, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8},
        [SIGNED, POSITIVE],
        [
            [[0.26953512, -0.46486536], [-0.9218879, -0.9658046], [0.62838656, 0.8321195], [0.20853058, 0.46220544]],
            [[0.18000002, 0.879], [0.567, -0.891], [0.69899994, -0.83], [0.414, -0.585]],
            [[0.8301501, 0.18074161], [0.4995, 0.24975], [1.03932, 0.84915495], [0.43956, 0.38961]],
        ],
    ),
    "lazy-adam": (
        LazyAdamKernel,
        {"lr": 0.01, "step": 2, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8},
        [SIGNED, POSITIVE],
        [
            [[0.26953512, -0.46486536], [-0.92, -0.97], [0.62838656, 0.8321195], [0.21, 0.46]],
            [[0.18000002, 0.879], [0.63, -0.99], [0.69899994, -0.83], [0.46, -0.65]],
            [[0.8301501, 0.18074161], [0.5, 0.25], [1.03932, 0.84915495], [0.44, 0.39]],
        ],
    ),
    "nesterov": (
        LazyAdamKernel,
        {"lr": 0.01, "step": 2, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "nesterov": True},
        [SIGNED, POSITIVE],
        [
            [[0.2693259, -0.4649102], [-0.92, -0.97], [0.6284094, 0.8318897], [0.21, 0.46]],
            [[0.18000002, 0.879], [0.63, -0.99], [0.69899994, -0.83], [0.46, -0.65]],
            [[0.8301501, 0.18074161], [0.5, 0.25], [1.03932, 0.84915495], [0.44, 0.39]],
        ],
    ),
    "ftrl-0.5": (
        FtrlKernel,
        {"lr": 0.1, "l1": 0.5, "l2": 0.01, "lr_power": -0.5},
        [POSITIVE, SIGNED],
        [
            [[0.0, -0.4000122], [-0.92, -0.97], [0.0, 0.041228313], [0.21, 0.46]],
            [[1.8101001, 1.1015999], [0.5, 0.25], [1.4, 0.8549], [0.44, 0.39]],
            [[-0.092761755, 4.7064133], [0.63, -0.99], [0.28050375, -0.8820249], [0.46, -0.65]],
        ],
    ),
    "ftrl-0.7": (
        FtrlKernel,
        {"lr": 0.1, "l1": 0.5, "l2": 0.01, "lr_power": -0.7},
        [POSITIVE, SIGNED],
        [
            [[0.009259972, -0.45401198], [-0.92, -0.97], [0.0, 0.04341162], [0.21, 0.46]],
            [[1.8101001, 1.1015999], [0.5, 0.25], [1.4, 0.8549], [0.44, 0.39]],
            [[-0.64046705, 5.3673773], [0.63, -0.99], [-0.1877954, -0.8898657], [0.46, -0.65]],
        ],
    ),
}
MOMENTUM_GRADIENT = [[0.99, 0.96], [0.0, 0.0], [0.6, 0.07000001], [0.0, 0.0]]
MOMENTUM_AFTER = [
    [[0.1629, -0.6343], [-0.9767, -0.8809], [0.5061, 0.9067], [0.1686, 0.51850003]],
    [[1.071, 1.743], [0.567, -0.891], [1.239, -0.767], [0.414, -0.585]],
]


def shards(kernel, *tables):
    return [kernel.backend.from_host(np.array(one, np.float32)[kernel.rows.start : kernel.rows.stop]) for one in tables]


def raw(backend, sizes):
    return [backend.from_host(np.full(size, 255, np.uint8)) for size in sizes]


def joined(backend, parts):
    return [np.concatenate([backend.to_host(shard) for shard in table]) for table in zip(*parts, strict=True)]


@pytest.mark.parametrize("servers", [1, 2, 3, 5])
@pytest.mark.parametrize("case", REFERENCE)
def test_sparse_kernels_give_the_reference_values(backend, case, servers):
    kind, settings, states, after = REFERENCE[case]
    gradient, parts = [backend.from_host(np.float32(GRADIENT)), backend.from_host(np.array(INDICES))], []
    for rank in range(servers):
        kernel = kind(backend, rank, servers).init((4, 2), 3)
        parts.append(shards(kernel, WEIGHTS, *states))
        kernel.execute(parts[-1] + gradient, raw(backend, kernel.workspace_sizes), **settings)
    np.testing.assert_allclose(joined(backend, parts), after, rtol=2e-6, atol=2e-6 if kind is FtrlKernel else 0)


@pytest.mark.parametrize("servers", [1, 3])
def test_momentum_gives_the_reference_values(backend, servers):
    parts = []
    for rank in range(servers):
        kernel = MomentumKernel(backend, rank, servers).init((4, 2))
        parts.append(shards(kernel, WEIGHTS, SIGNED, MOMENTUM_GRADIENT))
        kernel.execute(parts[-1], lr=0.1, momentum=0.9)
    np.testing.assert_allclose(joined(backend, parts)[:2], MOMENTUM_AFTER, rtol=2e-6)


def test_no_momentum_leaves_the_gradient_in_the_accumulator(backend):
    kernel = MomentumKernel(backend, 0, 1).init((4, 2))
    inputs = shards(kernel, WEIGHTS, SIGNED, MOMENTUM_GRADIENT)
    kernel.execute(inputs, lr=0.1, momentum=0)
    np.testing.assert_array_equal(backend.to_host(inputs[1]), np.float32(MOMENTUM_GRADIENT))


@pytest.mark.parametrize(
    ("indices", "expected"), [([5, 2, 8, 4], [WEIGHTS[1], [0, 0], [0, 0], WEIGHTS[0]]), ([7, 7], [WEIGHTS[3]] * 2)]
)
def test_a_look_up_gives_own_rows_and_zeros(backend, indices, expected):
    kernel = EmbeddingLookupKernel(backend, 1, 3).init((12, 2), len(indices))
    outputs = raw(backend, kernel.output_sizes)
    kernel.execute([backend.from_host(np.float32(WEIGHTS)), backend.from_host(np.array(indices))], (), outputs)
    np.testing.assert_array_equal(backend.to_host(outputs[0]).view(np.float32).reshape(-1, 2), np.float32(expected))


def test_rows_and_sizes_follow_from_the_global_shape(backend):
    kernels = [FtrlKernel(backend, rank, 4).init((10, 3, 2), 70, index_dtype="int32") for rank in range(4)]
    assert [kernel.rows for kernel in kernels] == [range(3), range(3, 6), range(6, 9), range(9, 10)]
    assert kernels[3].input_sizes == (24, 24, 24, 70 * 24, 70 * 4)
    assert (kernels[3].workspace_sizes, kernels[3].output_sizes) == ((70 * 24, 560, 560, 2 * 24), ())
    huge = LazyAdamKernel(backend, 0, 1).init((10**10, 6), 70)
    assert huge.workspace_sizes == kernels[3].workspace_sizes


@pytest.mark.parametrize("width", [1, 8])
@pytest.mark.parametrize("kind", [SparseAdamKernel, LazyAdamKernel, FtrlKernel])
def test_skewed_steps_of_changing_size_follow_the_formulas(backend, kind, width):
    rng, shape = np.random.default_rng(width), (23, width)
    expected = [rng.standard_normal(shape), *rng.uniform(0.1, 1, (2, *shape))]
    kernels = [kind(backend, rank, 3).init(shape) for rank in range(3)]
    parts = [shards(kernel, *expected) for kernel in kernels]
    for step, count in enumerate([300, 0, 7], 1):
        indices, values = rng.zipf(1.5, count) * 7 % 26 - 1, rng.standard_normal((count, width), np.float32)
        settings = {"lr": 0.1, "l1": 0.2, "l2": 0.1} if kind is FtrlKernel else {"lr": 0.1, "step": step}
        gradient = [backend.from_host(values.view(np.uint8)), backend.from_host(indices)]
        for kernel, state in zip(kernels, parts, strict=True):
            kernel.reinit(count).execute(state + gradient, raw(backend, kernel.workspace_sizes), **settings)
        inside, dense = (indices >= 0) & (indices < 23), np.zeros(shape)
        np.add.at(dense, indices[inside], values[inside])
        rows = slice(None) if kind is SparseAdamKernel else np.unique(indices[inside])
        (ftrl if kind is FtrlKernel else adam)(*expected, dense, rows, **settings)
    np.testing.assert_allclose(joined(backend, parts), expected, rtol=1e-4, atol=1e-5)


def test_bad_use_is_refused_by_name(backend):
    kernel = FtrlKernel(backend, 0, 1).init((4, 2), 3)
    state, workspace = shards(kernel, WEIGHTS, POSITIVE, SIGNED), raw(backend, kernel.workspace_sizes)
    inputs = [*state, backend.from_host(np.float32(GRADIENT)), backend.from_host(np.array(INDICES))]
    refusals = {
        "The rank must be a whole number from 0 to 1": lambda: FtrlKernel(backend, 2, 2),
        "needs a Backend": lambda: FtrlKernel("cpu", 0, 1),
        "Call init": lambda: FtrlKernel(backend, 0, 1).input_sizes,
        "starts with its rows": lambda: FtrlKernel(backend, 0, 1).init(()),
        "dtype must be one of float32, float64": lambda: FtrlKernel(backend, 0, 1).init((4, 2), dtype=np.int8),
        "number of indices": lambda: kernel.reinit(-1),
        "takes 4 workspace buffers, not 0": lambda: kernel.execute(inputs, lr=0.1),
        "input 3 has 32 bytes": lambda: kernel.execute([*state, state[0], inputs[4]], workspace, lr=0.1),
        "input 4 has 24 bytes of float32": lambda: kernel.execute([*inputs[:4], inputs[3]], workspace, lr=0.1),
        "input 0 must be a contiguous": lambda: kernel.execute([state[0].T, *inputs[1:]], workspace, lr=0.1),
        "FTRL's lr": lambda: kernel.execute(inputs, workspace, lr=0),
        "lr_power": lambda: kernel.execute(inputs, workspace, lr=0.1, lr_power=0.5),
    }
    for message, call in refusals.items():
        with pytest.raises(InputError, match=message):
            call()
    np.testing.assert_array_equal(backend.to_host(state[0]), np.float32(WEIGHTS))
