"""Stream capture on the emulator. As on a device, captured work is only noted, with the arguments that it had then."""

from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import numpy as np

from cuda_kernels.gpu import cublas
from support import emulator_memory as memory
from support.emulator_memory import DeviceArray, DeviceFault


class Graph:
    def __init__(self, emulator, work):
        self._nodes, self._allocated = [], []
        empty, from_host = self._keeping(memory.empty), emulator.from_host
        replaced = [
            (emulator, "launch", self._noting(emulator.launch)),
            (emulator, "copy", self._noting(emulator.copy)),
            (emulator, "from_host", lambda x: self._redoing(from_host)(x) if isinstance(x, DeviceArray) else _refuse()),
            *((emulator, name, _refuse) for name in ("to_host", "upload", "synchronize")),
            (memory, "empty", empty),
            (memory.ArrayModule, "empty", staticmethod(empty)),
            (memory, "on_device", self._redoing(memory.on_device)),
            (DeviceArray, "__setitem__", self._noting(DeviceArray.__setitem__)),
            *((DeviceArray, name, self._redoing(getattr(np.ndarray, name))) for name in ("copy", "astype", "reshape")),
        ]
        with ExitStack() as patches:
            for owner, name, replacement in replaced:
                patches.enter_context(patch.object(owner, name, replacement))
            products = {name: self._noting(gemm) for name, gemm in cublas.stand_ins.items()}
            patches.enter_context(patch.dict(cublas.stand_ins, products))
            work()
        self._poison()

    def __call__(self):
        self._poison()
        for node in self._nodes:
            node()

    def _poison(self):
        for array in self._allocated:
            np.asarray(array).ravel("K").view(np.uint8)[:] = memory.POISON

    def _keeping(self, allocate):
        def kept(*arguments, **options):
            self._allocated.append(allocate(*arguments, **options))
            return self._allocated[-1]

        return kept

    def _noting(self, function):
        return lambda *arguments: self._nodes.append(partial(function, *arguments))

    def _redoing(self, function):
        """For an array operation that gives either a view or new memory, which each replay must fill again."""

        def redone(*arguments, **options):
            count = len(self._allocated)
            result = function(*arguments, **options)
            sources = [np.asarray(one) for one in arguments if isinstance(one, DeviceArray)]
            if not any(np.may_share_memory(np.asarray(result), source) for source in sources):
                self._allocated[count:] = [result]
                self._nodes.append(lambda: np.copyto(np.asarray(result), np.asarray(function(*arguments, **options))))
            return result

        return redone


def _refuse(*arguments):
    raise DeviceFault("The host cannot wait for a stream, or copy to or from it, while it is being captured.")
