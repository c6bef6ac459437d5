"""The files of a model, in a folder or on the Hugging Face hub."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from mesh.errors import InputError
from mesh.files import read_text

CONFIG = "config.json"
MAX_JSON_CHARACTERS = 2**26


class Files(Protocol):
    def find(self, name: str) -> Path | None:
        """A local path to the file, or None if the model has no such file."""

    def names(self) -> Sequence[str]: ...


class NoFiles:
    """A preset or a lone config."""

    def find(self, name: str) -> None:
        return None

    def names(self) -> Sequence[str]:
        return ()


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def find(self, name: str) -> Path | None:
        # A broken link is found, so that reading it fails by name.
        return self._path / name if name in self.names() else None

    def names(self) -> Sequence[str]:
        try:
            return sorted(entry.name for entry in self._path.iterdir())
        except OSError as error:
            raise InputError(f"Cannot list {self._path}: {error.strerror}.") from error


class Hub:
    """Downloads a file when it is first asked for, from the commit that the first file came from."""

    def __init__(self, repository: str) -> None:
        self._repository = repository
        self._commit: str | None = None

    def find(self, name: str) -> Path | None:
        import huggingface_hub as hub

        with self._explaining_failures():
            if self._commit and (known := hub.try_to_load_from_cache(self._repository, name, revision=self._commit)):
                # The cache also remembers which files a commit lacks, which lets a model load offline.
                return Path(known) if isinstance(known, str) else None
            try:
                path = Path(hub.hf_hub_download(self._repository, name, revision=self._commit))
            except hub.errors.RemoteEntryNotFoundError:
                return None
            except hub.errors.LocalEntryNotFoundError as error:
                # A mirror answers a plain 404 for a file that is not there, which the client takes for an outage.
                cause = error.__cause__
                if self._commit and isinstance(cause, hub.errors.HfHubHTTPError) and cause.response.status_code == 404:
                    return None
                raise
        self._commit = path.parent.name
        return path

    def names(self) -> Sequence[str]:
        import huggingface_hub as hub

        with self._explaining_failures():
            return hub.list_repo_files(self._repository, revision=self._commit)

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        from huggingface_hub import errors

        name = self._repository
        try:
            yield
        except errors.GatedRepoError as error:
            raise InputError(
                f"{name} is gated. Accept its terms on the Hugging Face hub and run `hf auth login`, "
                "or plan with a preset or a config file."
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise InputError(
                f"{name} is neither a path here nor a model on the Hugging Face hub. "
                "Check the spelling; for a private model, run `hf auth login`."
            ) from error
        except Exception as error:  # The hub's client passes on the errors of whichever HTTP library it is built on.
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise InputError(
                f"{name} is not a path here, and fetching it from the Hugging Face hub failed. "
                f"Check the connection, or give a preset, a config file or a folder. The cause: {cause}"
            ) from error


def read_json(path: Path, most: int = MAX_JSON_CHARACTERS) -> dict[str, Any]:
    text = read_text(path, most)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold one JSON object, not a {type(value).__name__}.")
    return value
