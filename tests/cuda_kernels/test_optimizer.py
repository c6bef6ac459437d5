import numpy as np
import pytest
from ml_dtypes import bfloat16

from cuda_kernels.cpu.optimizer import adamw_settings
from support.emulator import EMULATOR, emulated_backends

# Shape, dtype, the copy's dtype, weight decay, and how far past an aligned address the arrays start.
TENSORS = [
    ((37, 1001), np.float32, bfloat16, 0.1, 0),
    ((), np.float32, None, 0.0, 0),
    ((0, 4), np.float32, bfloat16, 0.1, 0),
    ((4099,), np.float32, np.float16, 0.0, 1),
    ((13, 3), np.float64, np.float32, 0.3, 1),
]
ADAM = {"lr": 0.01, "beta1": 0.9, "beta2": 0.95, "eps": 1e-3}


def place(backend, arrays):
    return [
        None
        if array is None
        else backend.from_host(np.concatenate([np.zeros(shift, array.dtype), array.ravel()]))[shift:].reshape(shape)
        for array, (shape, *_, shift) in zip(arrays, TENSORS, strict=True)
    ]


def check_against_torch(backend, make_optimizer, update, states, max_norm):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)

    def draw(scale):
        return [np.asarray(scale * rng.standard_normal(shape)).astype(dtype) for shape, dtype, *_ in TENSORS]

    weights, decays = draw(1), [tensor[3] for tensor in TENSORS]
    parameters = [torch.tensor(weight, requires_grad=True) for weight in weights]
    groups = [{"params": [p], "weight_decay": decay} for p, decay in zip(parameters, decays, strict=True)]
    optimizer = make_optimizer(torch.optim, groups)
    masters, state = place(backend, weights), [place(backend, draw(0)) for _ in range(states)]
    copies = place(backend, [dtype and np.zeros(shape, dtype) for shape, _, dtype, *_ in TENSORS])
    for step, scale in enumerate((1, 0.01, 3), 1):  # the second step is below the clipping threshold
        drawn = draw(scale)
        for parameter, gradient in zip(parameters, drawn, strict=True):
            parameter.grad = torch.tensor(gradient)
        if max_norm is not None:
            torch.nn.utils.clip_grad_norm_(parameters, max_norm)
        optimizer.step()
        gradients = place(backend, drawn)
        squared_norm = backend.kernels["sum_of_squares"](*gradients)
        update(step, masters, gradients, state, copies, squared_norm, decays=decays, max_norm=max_norm)
        for gradient, original in zip(gradients, drawn, strict=True):
            np.testing.assert_array_equal(backend.to_host(gradient), original)
    for master, copy, parameter in zip(masters, copies, parameters, strict=True):
        master = backend.to_host(master)
        tolerance = 1e-12 if master.dtype == np.float64 and max_norm is None else 1e-6
        np.testing.assert_allclose(master, parameter.detach().numpy(), rtol=tolerance, atol=tolerance)
        if copy is not None:
            assert backend.to_host(copy).tobytes() == master.astype(copy.dtype).tobytes()


@pytest.mark.parametrize("max_norm", [None, 10])
def test_adamw_matches_torch(backend, max_norm):
    def make_optimizer(optim, groups):
        return optim.AdamW(groups, ADAM["lr"], (ADAM["beta1"], ADAM["beta2"]), ADAM["eps"])

    def update(step, masters, gradients, moments, *rest, **options):
        backend.kernels["adamw"](masters, gradients, *moments, *rest, step=step, **ADAM, **options)

    check_against_torch(backend, make_optimizer, update, 2, max_norm)


@pytest.mark.parametrize(("momentum", "max_norm"), [(0, 10), (0.9, None), (0.9, 10)])
def test_sgd_matches_torch(backend, momentum, max_norm):
    def update(_, masters, gradients, state, *rest, **options):
        velocities = state[0] if momentum else []
        backend.kernels["sgd"](masters, gradients, velocities, *rest, lr=0.1, momentum=momentum, **options)

    check_against_torch(backend, lambda optim, groups: optim.SGD(groups, 0.1, momentum), update, 1, max_norm)


def test_more_tensors_than_one_table_holds(backend):
    count = 1100
    weights, gradients = backend.from_host(np.zeros((count, 1), np.float32)), np.arange(count, dtype=np.float32)
    pieces = list(backend.from_host(gradients[:, None]))
    squared_norm = backend.kernels["sum_of_squares"](*pieces)
    assert backend.to_host(squared_norm)[0] == sum(i * i for i in range(count))
    options = {"decays": [0] * count, "lr": 1, "momentum": 0, "max_norm": None}
    backend.kernels["sgd"](list(weights), pieces, [], [None] * count, squared_norm, **options)
    np.testing.assert_array_equal(backend.to_host(weights)[:, 0], -gradients)


@pytest.mark.parametrize("norm", [np.nan, np.inf])
@pytest.mark.parametrize("max_norm", [1, None])
def test_a_norm_that_is_not_finite_changes_only_the_copy(backend, norm, max_norm):
    weight, first, second, gradient = (backend.from_host(np.full(3, x, np.float32)) for x in (2, 3, 4, norm))
    copy, squared_norm = backend.from_host(np.zeros(3, bfloat16)), backend.from_host(np.array([norm]))
    options = {"decays": [0.1], "step": 1, "max_norm": max_norm, **ADAM}
    backend.kernels["adamw"]([weight], [gradient], [first], [second], [copy], squared_norm, **options)
    assert [backend.to_host(x).tolist() for x in (weight, first, second, copy)] == [[x] * 3 for x in (2, 3, 4, 2)]


def test_stored_settings_replace_those_given_by_value(backend):
    def updated(**options):
        arrays = [[backend.from_host(np.full(3, x, np.float32))] for x in (2, 1, 3, 4)]
        common = [None], backend.from_host(np.ones(1))
        backend.kernels["adamw"](*arrays, *common, decays=[0.1], max_norm=None, **ADAM | options)
        return backend.to_host(arrays[0][0]).tolist()

    stored = backend.from_host(np.array(adamw_settings(**ADAM, step=5)))
    assert updated(lr=1.0, step=1, stored=stored) == updated(step=5) != updated(step=1)


def test_sum_of_squares_takes_any_floats(backend):
    rng = np.random.default_rng(1)
    kinds = [((70001,), np.float32), ((5, 2001), bfloat16), ((9, 2), np.float16), ((), np.float64), ((0,), np.float32)]
    arrays = [np.asarray(rng.standard_normal(shape)).astype(dtype) for shape, dtype in kinds]
    total = backend.to_host(backend.kernels["sum_of_squares"](*(backend.from_host(x).T for x in arrays)))
    assert (total.shape, total.dtype) == ((1,), np.float64)
    assert total[0] == pytest.approx(sum((x.astype(float) ** 2).sum() for x in arrays), rel=1e-12)


def test_sum_of_squares_of_nothing_and_beyond_float32(backend):
    sum_of_squares = backend.kernels["sum_of_squares"]
    assert backend.to_host(sum_of_squares()).tolist() == [0]
    assert backend.to_host(sum_of_squares(backend.from_host(np.float32([2**100] * 2)))).tolist() == [2.0**201]


def test_a_step_over_many_tensors_takes_three_launches():
    (backend,) = emulated_backends(1)
    tensors = [list(backend.from_host(np.ones((300, 4), np.float32))) for _ in range(4)]
    before = EMULATOR.launches.total()
    with backend.activate():
        norm = backend.kernels["sum_of_squares"](*tensors[1])
        backend.kernels["adamw"](*tensors, [None] * 300, norm, decays=[0.1] * 300, step=1, max_norm=1, **ADAM)
    assert EMULATOR.launches.total() - before == 3
