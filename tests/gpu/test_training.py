"""The trainer's tests, on real devices."""

from support.recollect import device_tests

globals().update(device_tests("planner/runtime/test_*.py"))
