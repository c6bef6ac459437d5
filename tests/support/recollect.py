"""Collect tests a second time from `tests/gpu/`, where their fixtures open real devices."""

import importlib.util
import inspect
from pathlib import Path

TESTS = Path(__file__).parents[1]
BACKEND_FIXTURES = {"backend", "cuda_backend", "open_backends"}


def device_tests(pattern):
    """The tests that take a backend fixture in the files matching `pattern`, and those files' fixtures.

    Use it as `globals().update(device_tests("cuda_kernels/test_*.py"))`. Each name gains that of its file.
    """
    found = {}
    for path in sorted(TESTS.glob(pattern)):
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        for name, value in vars(module).items():
            if type(value).__module__ == "_pytest.fixtures":
                assert found.setdefault(name, value) is value, f"Two files define the fixture {name!r}; rename one."
            elif name.startswith("test_") and BACKEND_FIXTURES & set(inspect.signature(value).parameters):
                found[f"{path.stem}__{name.removeprefix('test_')}"] = value
    return found
