"""What several kernels need: the type to compute in, and blocks of rows that keep temporaries small."""

from math import prod

import torch
from torch import Tensor

# On a CPU a block stays in the cache. On a GPU it is large enough to hide the launches.
_BLOCK_ELEMENTS = {"cpu": 2**18, "cuda": 2**26}


def wide(*dtypes: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32


def accumulator(source: torch.dtype, result: torch.dtype) -> torch.dtype:
    return wide(source, result) if source.is_floating_point else torch.int64


def as_rows(x: Tensor) -> Tensor:
    return x.reshape(prod(x.shape[:-1]), x.shape[-1])


def row_blocks(rows: int, width: int, device: torch.device, least: int = 1) -> list[slice]:
    step = max(least, _BLOCK_ELEMENTS[device.type] // max(width, 1))
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
