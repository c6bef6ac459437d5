"""The layers of convolutional and encoder models against PyTorch, on a real device."""

from support.recollect import device_tests

globals().update(device_tests("planner/test_image_layers.py"))
