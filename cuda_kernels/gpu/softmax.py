"""Softmax over the last axis, and its gradient, each in one pass over memory."""

from cuda_kernels import launch
from cuda_kernels.gpu.elementwise import dense
from cuda_kernels.gpu.rows import rows_and_width, team_for
from cuda_kernels.gpu.walk import row_lanes
from cuda_kernels.launch import Array

HELD_VECTORS = 4  # over all the inputs


def _by_rows(name: str, *inputs: Array) -> Array:
    rows, width = rows_and_width(inputs[-1])
    dtypes = [x.dtype for x in inputs]
    team = team_for(width, row_lanes(width, *dtypes), HELD_VECTORS // len(inputs))
    result = launch.empty(inputs[-1].shape, dtypes[-1])
    kernel = launch.kernel("softmax.cu", name, *dtypes, *team)
    kernel(team.blocks(rows), team.block, result, *map(dense, inputs), rows, width)
    return result


def softmax(x: Array) -> Array:
    return _by_rows("softmax", x)


def softmax_backward(grad: Array, y: Array) -> Array:
    return _by_rows("softmax_backward", grad, y)


KERNELS = {"softmax": softmax, "softmax_backward": softmax_backward}
