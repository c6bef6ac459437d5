"""A tensor behind the few calls that the runtime makes on NumPy and CuPy arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from cuda_kernels.aten import numpy_dtype, torch_dtype
from strategy.graph import DType, Shape


class _Flags(NamedTuple):
    c_contiguous: bool


class TorchArray:
    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    @property
    def shape(self) -> Shape:
        return tuple(self.tensor.shape)

    @property
    def ndim(self) -> int:
        return len(self.tensor.shape)

    @property
    def size(self) -> int:
        return int(self.tensor.numel())

    @property
    def dtype(self) -> DType:
        return numpy_dtype(self.tensor.dtype)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def flags(self) -> _Flags:
        return _Flags(self.tensor.is_contiguous())

    def __len__(self) -> int:
        return len(self.tensor)

    def __getitem__(self, index: Any) -> TorchArray:
        return TorchArray(self.tensor[index])

    def __add__(self, other: TorchArray) -> TorchArray:
        return TorchArray(self.tensor + other.tensor)

    def reshape(self, *shape: Any) -> TorchArray:
        return TorchArray(self.tensor.reshape(*shape))

    def transpose(self, axes: Sequence[int]) -> TorchArray:
        return TorchArray(self.tensor.permute(axes))

    def copy(self, order: str = "C") -> TorchArray:
        return TorchArray(self.tensor.clone(memory_format=torch.contiguous_format))

    def astype(self, dtype: DType, copy: bool = True) -> TorchArray:
        return TorchArray(self.tensor.to(torch_dtype(dtype), copy=copy))

    def view(self, dtype: Any) -> TorchArray:
        return TorchArray(self.tensor.view(torch_dtype(np.dtype(dtype))))

    def fill(self, value: float) -> None:
        self.tensor.fill_(value)


class ArrayModule:
    """What the runtime takes from `numpy` or `cupy`, for one device."""

    ndarray = TorchArray

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def empty(self, shape: Any, dtype: DType) -> TorchArray:
        return TorchArray(torch.empty(shape, dtype=torch_dtype(dtype), device=self._device))

    def zeros(self, shape: Any, dtype: DType) -> TorchArray:
        return TorchArray(torch.zeros(shape, dtype=torch_dtype(dtype), device=self._device))

    def concatenate(self, arrays: Sequence[TorchArray]) -> TorchArray:
        return TorchArray(torch.cat([array.tensor for array in arrays]))
