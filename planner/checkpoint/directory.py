"""A directory of checkpoints. Each is a folder, which appears and disappears in one rename."""

from __future__ import annotations

import errno
import fcntl
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mesh.errors import InputError
from planner.checkpoint.manifest import MANIFEST, read_manifest

LOCK = ".meshplan-lock"
_COMPLETE = re.compile(r"step-([0-9]{8,19})(?:\.([0-9]{1,19}))?")  # a step that is saved again gets .1, .2 and so on
_DRAFT = re.compile(r"\.meshplan-[0-9a-f]{16}\.partial")
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_log = logging.getLogger(__name__)


def as_folder(given: str | os.PathLike[str]) -> Path:
    if not isinstance(given, str | os.PathLike) or not os.fspath(given) or "\0" in os.fspath(given):
        raise InputError(f"Expected the path of a folder, not {given!r}.")
    return Path(os.path.expanduser(given))  # noqa: PTH111 - Path's own method fails for an unknown user


@contextmanager
def explaining(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot {action}: {error.strerror} ({error.filename}).") from error


def complete(directory: Path) -> list[Path]:
    """From the oldest to the newest."""
    with explaining(f"list the checkpoints in {directory}"), suppress(FileNotFoundError):
        return sorted((one for one in directory.iterdir() if _COMPLETE.fullmatch(one.name)), key=_order)
    return []


def _order(folder: Path) -> tuple[int, int]:
    step, _, repeat = folder.name.removeprefix("step-").partition(".")
    return int(step), int(repeat or 0)


def make_folder(folder: Path) -> None:
    missing = [one for one in (folder, *folder.parents) if not one.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for one in missing:
        sync(one.parent)


def sync(folder: Path) -> None:
    """Makes the folder's list of names outlast a loss of power."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # from file systems that have no such operation
            raise
    finally:
        os.close(descriptor)


@contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Keeps other writers out. The lock ends with its process, however that ends."""
    with explaining(f"write to {directory}"):
        make_folder(directory)
        file = (directory / LOCK).open("ab")
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another run is using {directory}. Stop it, or choose another folder.") from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            _log.warning("The file system of %s has no locks, so a second run there would go unnoticed.", directory)
        yield


def new_draft(directory: Path) -> Path:
    """An empty folder, made after clearing away those of writers that were killed."""
    for draft in [one for one in directory.iterdir() if _DRAFT.fullmatch(one.name)]:
        discard(draft)
    draft = _draft_path(directory)
    draft.mkdir()
    return draft


def _draft_path(directory: Path) -> Path:
    return directory / f".meshplan-{os.urandom(8).hex()}.partial"


def publish(draft: Path, step: int) -> Path:
    repeats = [repeat + 1 for saved, repeat in map(_order, complete(draft.parent)) if saved == step]
    sync(draft)
    folder = draft.rename(draft.with_name(f"step-{step:08}{f'.{repeats[-1]}' if repeats else ''}"))
    sync(draft.parent)
    return folder


def prune(directory: Path, keep: int) -> None:
    for folder in complete(directory)[:-keep]:
        with suppress(InputError, OSError):
            if {one.name for one in folder.iterdir()} <= {MANIFEST, *read_manifest(folder).files}:
                discard(folder)


def discard(folder: Path) -> None:
    """Renames the folder first, so that no kill and no other writer can leave a part of it under a complete name."""
    with suppress(OSError):
        if folder.is_dir() and not folder.is_symlink():
            doomed = folder.rename(_draft_path(folder.parent))
            sync(folder.parent)
            shutil.rmtree(doomed)
