"""Sparse gradients of embedding tables, and their optimizers. The NumPy twins in `cpu.tables` describe each kernel."""

from collections.abc import Sequence

from cuda_kernels import launch
from cuda_kernels.cpu.tables import adam_step_size
from cuda_kernels.dtypes import DType
from cuda_kernels.gpu.indexing import sum_by_row
from cuda_kernels.gpu.walk import THREADS, row_lanes
from cuda_kernels.launch import Array, ceil_div
from cuda_kernels.repeats import repeats_workspace


def sum_repeats(
    grad: Array, ids: Array, *, start: int, rows: int, dtype: DType, workspace: Sequence[Array] = ()
) -> tuple[Array, Array]:
    sums, *scratch = workspace or [launch.empty(*one) for one in repeats_workspace(ids.size, grad.shape[-1], dtype)]
    return sum_by_row(sums, grad, ids, start, rows, scratch, sparse=True), sums


def _update(
    rule: str,
    settings: Sequence[float],
    state: Sequence[Array],
    copy: Array | None,
    gradient: tuple[Array, Array],
    lazy: bool,
    squared_norm: Array | None,
    max_norm: float | None,
) -> None:
    """`settings` fill the rule's struct. `state` holds the master, then the rule's two states."""
    (rows, width), dtype, (found, sums) = state[0].shape, state[0].dtype, gradient
    arrays = [*state, sums] if copy is None else [*state, sums, copy]
    if not all(array.flags.c_contiguous for array in arrays) or any(one.dtype != dtype for one in arrays[:4]):
        raise ValueError("A table, its state and its gradient must be contiguous and of one dtype.")
    is_aligned = not any(launch.address(array) % launch.VECTOR_BYTES for array in arrays)
    lanes = row_lanes(width, dtype) if is_aligned else 1
    template = dtype, dtype if copy is None else copy.dtype, rule, lanes, lazy
    clipping = (None, 0.0) if max_norm is None else (squared_norm, float(max_norm))
    blocks = ceil_div((found.size if lazy else rows) * width // lanes, THREADS)
    arguments = *state, copy, found, sums, found.size, rows, width, launch.by_value(settings, dtype), *clipping
    launch.kernel("tables.cu", "update_rows", *template)(blocks, THREADS, *arguments)


def adam_rows(
    master: Array,
    first_moment: Array,
    second_moment: Array,
    copy: Array | None,
    found: Array,
    sums: Array,
    squared_norm: Array | None,
    *,
    lazy: bool,
    nesterov: bool,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    max_norm: float | None,
) -> None:
    settings = adam_step_size(lr, beta1, beta2, step), eps, beta1, 1 - beta1, beta2, 1 - beta2, nesterov
    _update("Adam", settings, (master, first_moment, second_moment), copy, (found, sums), lazy, squared_norm, max_norm)


def ftrl_rows(
    master: Array,
    accumulator: Array,
    linear: Array,
    copy: Array | None,
    found: Array,
    sums: Array,
    squared_norm: Array | None,
    *,
    lr: float,
    l1: float,
    l2: float,
    lr_power: float,
    max_norm: float | None,
) -> None:
    settings = lr, l1, l2, -lr_power
    _update("Ftrl", settings, (master, accumulator, linear), copy, (found, sums), True, squared_norm, max_norm)


KERNELS = {"sum_repeats": sum_repeats, "adam_rows": adam_rows, "ftrl_rows": ftrl_rows}
