"""Layer norm and RMS norm over the last axis, and their gradients, each in one pass over memory."""

from cuda_kernels import launch
from cuda_kernels.dtypes import DType, wide
from cuda_kernels.gpu.elementwise import dense
from cuda_kernels.gpu.reduce import reduce
from cuda_kernels.gpu.rows import rows_and_width, team_for
from cuda_kernels.gpu.walk import row_lanes
from cuda_kernels.launch import Array

FORWARD_HELD = 4
# The backward pass keeps a sum for every column that a thread holds, so it takes few columns of several rows.
BACKWARD_HELD = 1
BACKWARD_VECTORS = 2
BACKWARD_THREADS_PER_MULTIPROCESSOR = 512


def norm(x: Array, weight: Array, bias: Array = None, *, eps: float, center: bool) -> tuple[Array, Array, Array]:
    real = wide(x.dtype, weight.dtype, (weight if bias is None else bias).dtype)
    weight = dense(weight, weight.dtype if bias is None or bias.dtype == weight.dtype else real)
    bias = None if bias is None else dense(bias, weight.dtype)
    rows, width = rows_and_width(x)
    team = team_for(width, row_lanes(width, x.dtype), FORWARD_HELD)
    results = launch.empty(x.shape, x.dtype), launch.empty(x.shape[:-1], real), launch.empty(x.shape[:-1], real)
    kernel = launch.kernel("norm.cu", "norm_forward", x.dtype, weight.dtype, real, center, *team)
    scalars = rows, width, real.type(1 / max(width, 1)), real.type(eps)
    kernel(team.blocks(rows), team.block, *results, dense(x), weight, bias, *scalars)
    return results


def norm_backward(
    grad: Array, x: Array, weight: Array, mean: Array, rstd: Array, *, center: bool, dtypes: tuple[DType, ...]
) -> tuple[Array, ...]:
    real = wide(grad.dtype, x.dtype, weight.dtype, rstd.dtype, *dtypes)
    dx_dtype, *sum_dtypes = dtypes
    rows, width = rows_and_width(x)
    team = team_for(width, row_lanes(width, dx_dtype, grad.dtype, x.dtype), BACKWARD_HELD)
    rows_at_once = max(1, BACKWARD_VECTORS // team.held)
    resident = max(1, BACKWARD_THREADS_PER_MULTIPROCESSOR // team.block)
    blocks = min(resident * launch.runtime().multiprocessors(), team.blocks(launch.ceil_div(rows, rows_at_once)))

    dx = launch.empty(x.shape, dx_dtype)
    partials = launch.empty((len(sum_dtypes), blocks * team.block // team.threads, width), real)
    types = dx_dtype, grad.dtype, x.dtype, weight.dtype, real
    kernel = launch.kernel("norm.cu", "norm_backward", *types, center, len(sum_dtypes), rows_at_once, resident, *team)
    inputs = dense(grad), dense(x), dense(weight), dense(mean, real), dense(rstd, real)
    kernel(blocks, team.block, dx, partials, *inputs, rows, width, real.type(1 / max(width, 1)))
    sums = reduce(partials, how="sum", axes=(1,), dtype=sum_dtypes[0] if len(set(sum_dtypes)) == 1 else real)
    return dx, *(dense(sums[i, 0], dtype) for i, dtype in enumerate(sum_dtypes))


KERNELS = {"norm": norm, "norm_backward": norm_backward}
