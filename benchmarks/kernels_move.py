"""Packing, reducing shards, AdamW and min-plus, against PyTorch and the copy bandwidth.

python -m benchmarks.kernels_move
"""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from itertools import pairwise
from math import prod
from typing import Any

import torch
from torch import Tensor

from benchmarks.timing import Row, bandwidth_note, copy_bandwidth, device_name, device_seconds, print_table
from cuda_kernels import Array, open_backend
from cuda_kernels.dtypes import BFLOAT16

DEVICE = "cuda"
Kernels = Any

# Shape, dtype, the axis that is cut, and the number of pieces.
RESHARDS = [
    ((16, 4096, 4096), torch.bfloat16, 2, 8),
    ((16, 4096, 4096), torch.bfloat16, 1, 7),
    ((8192, 50257), torch.bfloat16, 1, 8),
    ((4096, 50257), torch.float32, 1, 8),
    ((65536, 32, 128), torch.bfloat16, 2, 8),
    ((1024, 4096), torch.bfloat16, 1, 8),
    ((256, 4096), torch.bfloat16, 1, 32),
]
GPT2_BLOCK = [(768, 2304), (2304,), (768, 768), (768, 3072), (3072,), (3072, 768), *[(768,)] * 6]
LLAMA_BLOCK = [*[(2048, 2048), (2048, 512), (2048,)] * 2, *[(2048, 8192)] * 3]
PARAMETERS = {
    "GPT-2": [(50257, 768), (1024, 768), (768,), (768,), *GPT2_BLOCK * 12],
    "1B Llama": [(128256, 2048), (2048,), *LLAMA_BLOCK * 16],
}
PRODUCTS = [(25, 25, 25, 32768), (125, 125, 125, 1024), (125, 125, 125, 16), (625, 625, 625, 8), (1000, 1000, 1000, 1)]


def random(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def ours(tensor: Tensor) -> Array:
    """The same memory, as a CuPy array."""
    import cupy

    if tensor.dtype == torch.bfloat16:
        return cupy.from_dlpack(tensor.view(torch.int16)).view(BFLOAT16)
    return cupy.from_dlpack(tensor)


def compare(name: str, work: Callable[[], object], peer: str, peer_work: Callable[[], object], moved: int) -> Row:
    seconds = device_seconds(work)
    return Row(name, seconds, peer, device_seconds(peer_work), bandwidth_note(moved, seconds))


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def reshard(kernels: Kernels, shape: tuple[int, ...], dtype: torch.dtype, axis: int, pieces: int) -> Iterator[Row]:
    size = -(-shape[axis] // pieces)
    cuts = list(pairwise(min(i * size, shape[axis]) for i in range(pieces + 1)))
    boxes = tuple(tuple(cut if i == axis else (0, n) for i, n in enumerate(shape)) for cut in cuts)
    shapes = [[stop - start for start, stop in box] for box in boxes]
    counts = [prod(piece) for piece in shapes]
    x = random(shape, dtype)
    flat = x.view(-1)

    def torch_pack() -> Tensor:
        return torch.cat([piece.reshape(-1) for piece in torch.split(x, size, axis)])

    def torch_unpack() -> Tensor:
        return torch.cat([piece.view(to) for piece, to in zip(torch.split(flat, counts), shapes, strict=True)], axis)

    label = f"{type_name(dtype)}{list(shape)}, axis {axis} in {pieces}"
    pack = partial(kernels["pack"], ours(x), boxes=boxes)
    unpack = partial(kernels["unpack"], ours(flat), boxes=boxes, shape=shape)
    yield compare(f"pack {label}", pack, "split, cat", torch_pack, 2 * x.nbytes)
    yield compare(f"unpack {label}", unpack, "split, cat", torch_unpack, 2 * x.nbytes)


def reductions(kernels: Kernels) -> Iterator[Row]:
    for count, dtype, skip in (
        (2, torch.float32, 0),
        (8, torch.float32, 0),
        (8, torch.bfloat16, 0),
        (8, torch.bfloat16, 1),
    ):
        shards = [random((2**26,), dtype)[skip:] for _ in range(count)]
        name = f"sum of {count} {'unaligned ' * skip}{type_name(dtype)} shards of 64M"
        work = partial(kernels["combine"], *map(ours, shards), how="sum")
        yield compare(name, work, "add in turn", partial(reduce, torch.add, shards), (count + 1) * shards[0].nbytes)
    total, x = random((2**27,)), random((2**27,), torch.bfloat16)
    work = partial(kernels["accumulate"], ours(total), ours(x))
    yield compare("accumulate 128M bfloat16 in float32", work, "add_", partial(total.add_, x), 10 * x.numel())


def optimizer_step(kernels: Kernels, model: str) -> Row:
    weights = [random(shape) for shape in PARAMETERS[model]]
    copies = [weight.bfloat16() for weight in weights]
    gradients = [torch.randn_like(weight) for weight in weights]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient
    optimizer = torch.optim.AdamW(weights, 1e-4, (0.9, 0.95), 1e-8, 0.1, fused=True)

    def torch_step() -> None:
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        torch._foreach_copy_(copies, weights)

    torch_step()
    moments = [[optimizer.state[weight][name] for weight in weights] for name in ("exp_avg", "exp_avg_sq")]
    arrays = [list(map(ours, tensors)) for tensors in (weights, gradients, *moments, copies)]
    options = {"lr": 1e-4, "beta1": 0.9, "beta2": 0.95, "eps": 1e-8, "step": 2, "max_norm": 1.0}

    def step() -> None:
        kernels["adamw"](*arrays, kernels["sum_of_squares"](*arrays[1]), decays=[0.1] * len(weights), **options)

    moved = 34 * sum(weight.numel() for weight in weights)
    return compare(f"norm, clip, AdamW, cast: {model}", step, "clip, fused AdamW, cast", torch_step, moved)


def product(kernels: Kernels, rows: int, depth: int, columns: int, batch: int) -> Row:
    a, b = random((rows, depth, batch)), random((depth, columns, batch))
    seconds = device_seconds(partial(kernels["min_plus"], ours(a), ours(b)))
    peer_seconds = device_seconds(lambda: (a[:, :, None] + b).amin(1))
    note = f"{rows * depth * columns * batch / seconds:.2e} steps/s"
    return Row(f"min-plus {rows} x {depth} x {columns}, batch {batch}", seconds, "add, amin", peer_seconds, note)


def measure() -> list[Row]:
    backend = open_backend("cuda")
    with backend.activate():
        rows = [row for case in RESHARDS for row in reshard(backend.kernels, *case)]
        rows += reductions(backend.kernels)
        rows += [optimizer_step(backend.kernels, model) for model in PARAMETERS]
        rows += [product(backend.kernels, *sizes) for sizes in PRODUCTS]
    backend.xp.get_default_memory_pool().free_all_blocks()
    torch.cuda.empty_cache()
    return rows


if __name__ == "__main__":
    print(f"{device_name()}, copying at {copy_bandwidth() / 1e9:.0f} GB/s")
    print_table(measure())
