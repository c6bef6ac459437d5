"""The NumPy twins of the CUDA kernels. A module offers its kernels by name in a `KERNELS` dictionary."""
