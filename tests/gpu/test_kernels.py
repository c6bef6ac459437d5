"""Every kernel test, on a real device."""

from support.recollect import device_tests

globals().update(device_tests("cuda_kernels/test_*.py"))
