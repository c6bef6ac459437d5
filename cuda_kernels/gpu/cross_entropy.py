"""Cross-entropy over a range of the vocabulary. Both kernels read the logits once."""

from itertools import pairwise

from cuda_kernels import launch
from cuda_kernels.dtypes import FLOAT64, wide
from cuda_kernels.gpu.elementwise import dense
from cuda_kernels.gpu.rows import Team, rows_and_width, team_for
from cuda_kernels.gpu.walk import vector_lanes
from cuda_kernels.launch import Array

STATISTICS_THREADS, STATISTICS_UNROLL = 256, 4
BACKWARD_THREADS, BACKWARD_UNROLL = 256, 2
_MOST_PADDING = 64  # elements in a row; the gradient gets the same


def _team(logits: Array, most_threads: int, unroll: int) -> Team:
    lanes = vector_lanes(logits.dtype)
    return Team(min(most_threads, team_for(logits.shape[-1], lanes, unroll).threads), lanes, unroll)


def _evenly_spaced(logits: Array) -> tuple[Array, int]:
    """The logits and the distance between their rows. The padded rows that `einsum` gives need no copy."""
    *outer, (width, step) = zip(logits.shape, logits.strides, strict=True)
    outer = [(size, stride) for size, stride in outer if size > 1]
    pitch = outer[-1][1] // logits.itemsize if outer else width
    is_even = step == logits.itemsize and all(stride == size * inner for (_, stride), (size, inner) in pairwise(outer))
    if is_even and 0 <= pitch - width < _MOST_PADDING and not launch.address(logits) % launch.VECTOR_BYTES:
        return logits, pitch
    return dense(logits), width


def cross_entropy_statistics(logits: Array, labels: Array, *, start: int) -> tuple[Array, Array]:
    (rows, width), (logits, pitch) = rows_and_width(logits), _evenly_spaced(logits)
    team = _team(logits, STATISTICS_THREADS, STATISTICS_UNROLL)
    results = launch.empty(labels.shape, FLOAT64), launch.empty(labels.shape, wide(logits.dtype))
    kernel = launch.kernel("cross_entropy.cu", "cross_entropy_statistics", logits.dtype, labels.dtype, *team)
    kernel(team.blocks(rows), team.block, *results, logits, dense(labels), rows, width, pitch, start)
    return results


def cross_entropy_backward(grad: Array, logits: Array, labels: Array, logsumexp: Array, *, start: int) -> Array:
    real = wide(grad.dtype, logits.dtype)
    (rows, width), (logits, pitch) = rows_and_width(logits), _evenly_spaced(logits)
    team = _team(logits, BACKWARD_THREADS, BACKWARD_UNROLL)
    tiles = launch.ceil_div(width, team.threads * team.lanes * team.held)
    dlogits = launch.empty((*logits.shape[:-1], pitch), logits.dtype)[..., :width]
    kernel = launch.kernel("cross_entropy.cu", "cross_entropy_backward", logits.dtype, labels.dtype, real, *team)
    inputs = dense(grad, real), logits, dense(labels), dense(logsumexp, FLOAT64)
    kernel(team.blocks(rows * tiles), team.block, dlogits, *inputs, rows, width, pitch, start, tiles)
    return dlogits


KERNELS = {"cross_entropy_statistics": cross_entropy_statistics, "cross_entropy_backward": cross_entropy_backward}
