"""Generates one fused kernel for a formula on strided, broadcast arrays. Copies and casts are such formulas too."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from cuda_kernels import launch
from cuda_kernels.dtypes import DType, is_float, wide
from cuda_kernels.gpu.formula import translate
from cuda_kernels.gpu.walk import THREADS, Walk, unroll_for, vector_lanes
from cuda_kernels.launch import Array, Extent

# Every thread issues all of its loads before it uses the first.
_SOURCE = """#include "elementwise.cuh"
using Real = {real};

template <int RANK, int LANES, int UNROLL>
__global__ void elementwise({parameters}, const Walk<RANK, {arrays}> walk) {{
    Values<int64, {arrays}> at[UNROLL];
    {held}
#pragma unroll
    for (int turn = 0; turn < UNROLL; ++turn) {{
        at[turn] = walk.offsets(walk_position<UNROLL>(turn, walk.positions));
        {loads}
    }}
#pragma unroll
    for (int turn = 0; turn < UNROLL; ++turn) {{
        {results}
#pragma unroll
        for (int lane = 0; lane < LANES; ++lane) {{
            {statements}
        }}
        {stores}
    }}
}}
"""


class _View(NamedTuple):
    """All that the choice of a kernel depends on, for one array."""

    dtype: DType
    shape: Extent
    byte_strides: Extent
    misalignment: int

    def strides(self, rank: int) -> Extent:
        """In elements, and zero along the axes that broadcast."""
        pairs = zip(self.shape, self.byte_strides, strict=True)
        return tuple(0 if size == 1 else stride // self.dtype.itemsize for size, stride in pairs) or (0,) * rank

    def allows(self, lanes: int, strides: Extent) -> bool:
        """Whether each vector of the walk is one repeated element, or one aligned access."""
        aligned = not self.misalignment % (lanes * self.dtype.itemsize) and not any(s % lanes for s in strides[:-1])
        return strides[-1] == 0 or (strides[-1] == 1 and aligned)


@lru_cache(maxsize=1024)
def _source(formula: Callable[..., Any], dtypes: tuple[DType, ...], repeated: tuple[bool, ...]) -> str:
    """The operands come first, each with a flag in `repeated`: it has one element for all the lanes of a vector."""
    types = [launch.c_type(dtype) for dtype in dtypes]
    operands, results = range(len(repeated)), range(len(repeated), len(dtypes))
    lanes = ["1" if flag else "LANES" for flag in repeated]
    statements, values = translate(
        formula, [(f"x{i}[turn][{0 if repeated[i] else 'lane'}]", dtypes[i]) for i in operands]
    )
    # Floats are narrowed a vector at a time, which takes half the instructions.
    staged = {i: "Real" if is_float(dtypes[i]) else types[i] for i in results}
    statements += [f"y{i}[lane] = convert<{staged[i]}>({value});" for i, value in zip(results, values, strict=True)]
    return _SOURCE.format(
        real=launch.c_type(wide(*dtypes)),
        arrays=len(dtypes),
        parameters=", ".join(f"{name}* array{i}" for i, name in enumerate(types)),
        held="\n".join(f"Vector<{types[i]}, {lanes[i]}> x{i}[UNROLL];" for i in operands),
        loads="\n".join(f"x{i}[turn] = load<{lanes[i]}>(array{i} + at[turn][{i}]);" for i in operands),
        results="\n".join(f"Vector<{staged[i]}, LANES> y{i};" for i in results),
        statements="\n".join(statements),
        stores="\n".join(f"store(array{i} + at[turn][{i}], y{i});" for i in results),
    )


@lru_cache(maxsize=4096)
def _plan(formula: Callable[..., Any], operands: int, *described: Any) -> tuple[launch.Kernel, int, Array]:
    views = [_View(*fields) for fields in described]
    shape = views[-1].shape
    walk = Walk.over(shape, [view.strides(len(shape)) for view in views])
    streamed = [all(strides) for strides in walk.strides]  # the others stay in the cache
    lanes = vector_lanes(*(view.dtype for view, flag in zip(views, streamed, strict=True) if flag))
    if walk.sizes[-1] % lanes or not all(map(_View.allows, views, [lanes] * len(views), walk.strides)):
        lanes = 1
    unroll = unroll_for(sum(lanes * views[i].dtype.itemsize for i in range(operands) if streamed[i]))
    repeated = tuple(lanes > 1 and strides[-1] == 0 for strides in walk.strides[:operands])
    source = _source(formula, tuple(view.dtype for view in views), repeated)
    walk = walk.in_vectors(lanes)
    kernel = launch.generated_kernel(source, "elementwise", len(walk.sizes), lanes, unroll)
    return kernel, walk.blocks(unroll), walk.argument()


def evaluate(formula: Callable[..., Any], operands: Sequence[Array], results: Sequence[Array]) -> None:
    """Write the formula's values into `results`, which share a shape and may be strided, but overlap no operand."""
    if not results[0].size:
        return
    arrays, address = (*operands, *results), launch.runtime().address
    described = [(x.dtype, x.shape, x.strides, address(x) % launch.VECTOR_BYTES) for x in arrays]
    kernel, blocks, walk = _plan(formula, len(operands), *described)
    kernel(blocks, THREADS, *arrays, walk)


def elementwise(
    *operands: Array, formula: Callable[..., Any], dtypes: tuple[DType, ...], shape: Extent
) -> tuple[Array, ...]:
    results = tuple([launch.empty(shape, dtype) for dtype in dtypes])
    evaluate(formula, operands, results)
    return results


def _same(_: Any, x: Any) -> Any:
    return x


def copy_into(destination: Array, source: Array) -> None:
    evaluate(_same, (source,), (destination,))


def dense(x: Array, dtype: DType | None = None) -> Array:
    """`x` in row-major order, aligned for vector accesses and of this dtype: itself if it is so already."""
    dtype = x.dtype if dtype is None else dtype
    if x.dtype == dtype and x.flags.c_contiguous and not launch.address(x) % launch.VECTOR_BYTES:
        return x
    return elementwise(x, formula=_same, dtypes=(dtype,), shape=x.shape)[0]


KERNELS = {"elementwise": elementwise}
