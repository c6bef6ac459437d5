"""The CUDA kernels. A module offers them by name in `KERNELS` and reaches the device only through `launch`."""
