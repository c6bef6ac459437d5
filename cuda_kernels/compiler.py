"""Compile CUDA source with NVRTC, once: binaries are kept on disk. Needs CuPy, but no driver or device."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_OPTIONS = ("--std=c++17", "--device-as-default-execution-space")  # the second admits generic lambdas


class CompileError(RuntimeError):
    """A kernel's source does not build. The message holds the compiler's log."""


def cache_path(*key: object) -> Path:
    """The file for whatever is built from `key`."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home / "meshplan" / "kernels" / hashlib.sha256(repr(key).encode()).hexdigest()


def cached(path: Path, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, from the file when it is there and whole. It works without a writable cache too."""
    with suppress(OSError):
        stored = path.read_bytes()
        content, checksum = stored[:-32], stored[-32:]
        if hashlib.sha256(content).digest() == checksum:
            return content
    content = build()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
            partial.write(content + hashlib.sha256(content).digest())
        Path(partial.name).replace(path)  # atomic: ranks in several processes compile the same kernels at once
    return content


def compile_kernel(source: str, name: str, architecture: int) -> tuple[str, bytes]:
    """The symbol of the function `name`, and a cubin for sm_<architecture> that holds it."""
    from cupy.cuda import nvrtc

    options = (*_OPTIONS, f"--gpu-architecture=sm_{architecture}")

    def build() -> bytes:
        program = nvrtc.createProgram(source, "kernel.cu", [], [])
        try:
            nvrtc.addNameExpression(program, name)
            nvrtc.compileProgram(program, options)
            return b"\0".join((nvrtc.getLoweredName(program, name).encode(), nvrtc.getCUBIN(program)))
        except nvrtc.NVRTCError as error:
            log = nvrtc.getProgramLog(program)
            raise CompileError(f"{name} does not compile for sm_{architecture}:\n{log}") from error
        finally:
            nvrtc.destroyProgram(program)

    symbol, _, cubin = cached(cache_path(source, name, options, nvrtc.getVersion()), build).partition(b"\0")
    return symbol.decode(), cubin + b"\0"  # CuPy takes the last byte for a terminator and drops it
