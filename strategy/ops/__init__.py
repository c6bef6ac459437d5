"""Every op that a graph can hold, by name."""

from strategy.ops.base import Op, Signature
from strategy.ops.channel_norms import BatchNorm, GroupNorm, Moments
from strategy.ops.contractions import CumulativeSum, Einsum, Extreme, Sum
from strategy.ops.elementwise import FUNCTIONS
from strategy.ops.experts import Experts, TopK
from strategy.ops.indexing import Concatenate, Embedding, Regroup, Slice
from strategy.ops.layers import Attention, CrossEntropy, Dropout, Norm, Rotary, Softmax
from strategy.ops.opaque import Opaque
from strategy.ops.windows import AveragePool, Convolution, MaxPool

OPS: dict[str, Op] = {
    **FUNCTIONS,
    "einsum": Einsum(),
    "sum": Sum(),
    "cumsum": CumulativeSum(),
    "max": Extreme("max"),
    "min": Extreme("min"),
    "slice": Slice(),
    "concatenate": Concatenate(),
    "regroup": Regroup(),
    "embedding": Embedding(),
    "softmax": Softmax(),
    "norm": Norm(),
    "rotary": Rotary(),
    "dropout": Dropout(),
    "attention": Attention(),
    "cross_entropy": CrossEntropy(),
    "top_k": TopK(values=False),
    "top_values": TopK(values=True),
    "experts": Experts(),
    "conv": Convolution(transposed=False),
    "conv_transpose": Convolution(transposed=True),
    "max_pool": MaxPool(),
    "avg_pool": AveragePool(),
    "moments": Moments(),
    "batch_norm": BatchNorm(),
    "group_norm": GroupNorm(),
    "opaque": Opaque(),
}

__all__ = ["OPS", "Op", "Signature"]
