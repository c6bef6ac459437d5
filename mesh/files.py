"""Output files, which are replaced whole or not at all."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from mesh.errors import InputError


def replace_file(path: str | os.PathLike[str], data: bytes, what: str) -> None:
    """Readers see the old content or the new, also after a crash. `what` names the file in an error."""
    try:
        if Path(path).exists() and not Path(path).is_file():
            Path(path).write_bytes(data)  # a pipe or a device, such as /dev/stdout, must stay what it is
        else:
            _swap_in(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise InputError(f"Cannot write the {what} {path}: {error.strerror}.") from error


def _swap_in(target: Path, data: bytes) -> None:
    draft = target.with_name(f".meshplan-{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
