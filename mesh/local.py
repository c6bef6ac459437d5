"""Describing this machine. The CUDA driver is asked directly, so that planning for it needs no CUDA packages."""

import ctypes
import os
import re
from dataclasses import replace
from itertools import takewhile

from mesh.errors import InputError
from mesh.hardware import GPU, GPU_PRESETS, NodeGroup

# Values of CUdevice_attribute. Clocks are in kHz, and the bus width in bits.
_CLOCK, _MULTIPROCESSORS, _MEMORY_CLOCK, _BUS_WIDTH, _MAJOR, _MINOR = 13, 16, 36, 37, 75, 76
_PCIE_BANDWIDTH = 32e9

# From each compute capability on: the generation, and FLOPs per multiprocessor per cycle in bfloat16, float16, float32.
_ARCHITECTURES = {
    (0, 0): ("volta", 128, 128, 128),
    (7, 0): ("volta", 128, 1024, 128),
    (8, 0): ("ampere", 2048, 2048, 128),
    (8, 6): ("ada", 1024, 1024, 256),
    (9, 0): ("hopper", 4096, 4096, 256),
    (10, 0): ("blackwell", 8192, 8192, 256),
    (12, 0): ("ada", 1024, 1024, 256),
}


def local_groups() -> list[NodeGroup]:
    """This machine as one node. With GPUs of several kinds, only the leading ones of the first kind are used."""
    if gpus := _visible_gpus():
        alike = list(takewhile(lambda gpu: gpu.name == gpus[0].name, gpus))
        return [NodeGroup(min(alike, key=lambda gpu: gpu.memory_bytes), 1, len(alike))]
    return [host_group()]


def host_group() -> NodeGroup:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return NodeGroup(replace(GPU_PRESETS["cpu"], memory_bytes=memory), 1, 1)


def _visible_gpus() -> list[GPU]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.pointer(count)):
        return []
    return [_describe(driver, ordinal) for ordinal in range(count.value)]


def _describe(driver: ctypes.CDLL, ordinal: int) -> GPU:
    """The device's preset with its real memory, or else an estimate from its clocks."""

    def call(function: str, *arguments: object) -> None:
        if status := getattr(driver, function)(*arguments):
            raise InputError(f"{function} failed on GPU {ordinal} with CUDA error {status}. Name the cluster: 8xh100.")

    def attribute(which: int) -> int:
        value = ctypes.c_int()
        call("cuDeviceGetAttribute", ctypes.pointer(value), which, device)
        return value.value

    device, memory, label = ctypes.c_int(), ctypes.c_size_t(), ctypes.create_string_buffer(256)
    call("cuDeviceGet", ctypes.pointer(device), ordinal)
    call("cuDeviceGetName", label, len(label), device)
    call("cuDeviceTotalMem_v2", ctypes.pointer(memory), device)
    name = "-".join(re.findall(r"[a-z0-9]+", label.value.decode(errors="replace").lower())).removeprefix("nvidia-")
    multiprocessors = attribute(_MULTIPROCESSORS)
    if preset := _matching_preset(name, multiprocessors, memory.value):
        return replace(preset, memory_bytes=memory.value)

    capability = (attribute(_MAJOR), attribute(_MINOR))
    generation, *per_cycle = _ARCHITECTURES[max(known for known in _ARCHITECTURES if known <= capability)]
    cycles = multiprocessors * attribute(_CLOCK) * 1e3
    flops = {dtype: rate * cycles for dtype, rate in zip(("bfloat16", "float16", "float32"), per_cycle, strict=True)}
    bandwidth = 2 * attribute(_MEMORY_CLOCK) * 1e3 * attribute(_BUS_WIDTH) / 8
    return GPU(name[:64], memory.value, flops, bandwidth, _PCIE_BANDWIDTH, generation, multiprocessors)


def _matching_preset(name: str, multiprocessors: int, memory_bytes: int) -> GPU | None:
    if {"pcie", "nvl"} & set(name.split("-")):  # the same chips as the presets, on slower boards
        return None
    matches = [
        preset
        for preset in GPU_PRESETS.values()
        if preset.name.partition("-")[0] in name.replace("-", "") and preset.multiprocessors == multiprocessors
    ]
    return min(matches, key=lambda preset: abs(preset.memory_bytes - memory_bytes), default=None)
