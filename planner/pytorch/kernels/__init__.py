"""The op kernels of `cuda_kernels`, on tensors of any device. Each module lists its own in `KERNELS`."""
