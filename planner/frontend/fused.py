"""What the functions of `planner.nn` share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mesh.errors import InputError
from planner.frontend.arrays import RECORDING, record
from strategy.graph import DType, Shape

Array = Any


def apply(op: str, inputs: Sequence[Array], shape: Shape, dtype: DType, **attributes: Any) -> Array:
    """Records the op in a trace, and otherwise runs it."""
    if RECORDING.get() is not None:
        return record(op, inputs, shape, dtype, **attributes)
    from planner.frontend import eager  # planning needs no kernels

    return eager.run(op, inputs, shape, dtype, **attributes)


@contextmanager
def scope(name: str) -> Iterator[None]:
    """Prefixes the names of the ops traced inside it. Scopes nest."""
    recording = RECORDING.get()
    if recording is None:
        yield
        return
    outer = recording.builder.scope
    recording.builder.scope = f"{outer}.{name}" if outer else str(name)
    try:
        yield
    finally:
        recording.builder.scope = outer


def misfit(function: str, wanted: str, *arrays: Array) -> InputError:
    found = ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays if array is not None)
    return InputError(f"nn.{function} needs {wanted}, not {found}.")
