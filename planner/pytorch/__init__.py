"""Runs a plan inside a PyTorch job: the same program and interpreter, on PyTorch's kernels and `torch.distributed`."""
