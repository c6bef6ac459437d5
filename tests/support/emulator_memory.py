"""The emulated devices' memory: NumPy arrays that know their device and, like CuPy's, refuse to mix with others."""

import math

import numpy as np

ALIGNMENT = 256  # as cudaMalloc gives
POISON = 0xFF  # NaN in every float type, -1 in the signed integers
_GUARD = bytes([POISON]) * 64

active_devices = []  # a stack: the last is the current device


class DeviceFault(AssertionError):
    """Code did what a real device would refuse or get wrong."""


def current_device():
    if not active_devices:
        raise DeviceFault("No device is current: work on device arrays inside `with backend.activate()`.")
    return active_devices[-1]


def check_local(array):
    if not isinstance(array, DeviceArray):
        raise DeviceFault(f"A host {type(array).__name__} was used as device memory.")
    if array.owner != current_device():
        raise DeviceFault(f"Device {current_device()} touched memory of device {array.owner}.")


def check_guards(array):
    """Fail if a kernel wrote just before or after the allocation that holds `array`."""
    if any(guard.tobytes() != _GUARD for guard in array.guards):
        raise DeviceFault(f"A kernel wrote outside the allocation of a {array.dtype} array of shape {array.shape}.")


def empty(shape, dtype=float):
    """Poisoned memory on the current device, between guards that are poisoned too."""
    shape = tuple(shape) if np.iterable(shape) else (shape,)
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.full(size + ALIGNMENT + 2 * len(_GUARD), POISON, np.uint8)
    start = len(_GUARD) + -(raw.ctypes.data + len(_GUARD)) % ALIGNMENT
    array = np.ndarray.__new__(DeviceArray, shape, dtype, raw, start)
    array.guards = raw[start - len(_GUARD) : start], raw[start + size : start + size + len(_GUARD)]
    return array


def upload(values):
    values = np.asarray(values)
    array = empty(values.shape, values.dtype)
    np.asarray(array)[...] = values
    return array


def _host_views(value, strict):
    if isinstance(value, np.ndarray) and (strict or isinstance(value, DeviceArray)):
        check_local(value)
        return np.asarray(value)
    if isinstance(value, list | tuple):
        return type(value)(_host_views(item, strict) for item in value)
    return value


def _device_results(result, operands):
    if isinstance(result, list | tuple):
        return type(result)(_device_results(item, operands) for item in result)
    if not isinstance(result, np.ndarray | np.generic):
        return result
    for operand in operands:
        if isinstance(operand, DeviceArray) and np.may_share_memory(result, np.asarray(operand)):
            view = result.view(DeviceArray)
            view.guards = operand.guards
            return view
    return upload(result)


def on_device(function, *arguments, strict=True, **options):
    """Call a NumPy function as CuPy would: on local arrays only, and with 0-d arrays in place of scalar results."""
    host_options = {name: _host_views(value, strict) for name, value in options.items()}
    result = function(*_host_views(arguments, strict), **host_options)
    if (out := options.get("out")) is not None:
        return out[0] if isinstance(out, tuple) and len(out) == 1 else out
    return _device_results(result, arguments)


class DeviceArray(np.ndarray):
    """`owner` is the index of the device that holds it."""

    def __array_finalize__(self, parent):
        if isinstance(parent, DeviceArray) and self.base is not None:
            self.owner, self.guards = parent.owner, parent.guards
            return
        if isinstance(parent, DeviceArray):
            check_local(parent)
        self.owner, self.guards = current_device(), ()

    def __array_ufunc__(self, ufunc, method, *operands, **options):
        return on_device(getattr(ufunc, method), *operands, **options)

    def __array_function__(self, function, types, arguments, options):
        return on_device(function, *arguments, **options)

    def __getitem__(self, key):
        item = super().__getitem__(key)
        if isinstance(item, np.ndarray):
            return item
        return super().__getitem__((*key, ...) if isinstance(key, tuple) else (key, ...))

    def __setitem__(self, key, value):
        check_local(self)
        np.asarray(self)[_host_views(key, strict=False)] = _host_views(value, strict=True)

    def __repr__(self):
        return f"<device {self.owner}: {np.asarray(self)!r}>"

    __str__ = __repr__


class ArrayModule:
    """Stands in for the `cupy` module."""

    ndarray = DeviceArray
    empty = staticmethod(empty)

    def asarray(self, values, dtype=None):
        return on_device(np.asarray, values, dtype, strict=False)

    def array(self, values, dtype=None):
        return on_device(np.array, values, dtype, strict=False)

    def empty_like(self, array, dtype=None):
        return empty(array.shape, array.dtype if dtype is None else dtype)

    def __getattr__(self, name):
        value = getattr(np, name)
        if isinstance(value, type | np.ufunc) or not callable(value):
            return value
        return lambda *arguments, **options: on_device(value, *arguments, **options)
