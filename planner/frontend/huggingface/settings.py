"""Checked reads of a config's values, which remember what was read so that nothing is dropped unseen."""

import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

from mesh.checks import real_number, whole_number
from mesh.errors import InputError, suggest

_REQUIRED: Any = object()


class Settings:
    """An absent key takes the default. Where a value of some type is expected, only the `nullable` keys may be null."""

    def __init__(self, values: Mapping[str, Any], nullable: Collection[str], prefix: str = "") -> None:
        self._values = values
        self._nullable = nullable
        self._prefix = prefix
        self._read: set[str] = set()

    def name(self, key: str) -> str:
        return self._prefix + key

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        value = self._values.get(key)
        return default if value is None else value

    def _expected(self, key: str, default: Any) -> Any:
        if self.is_null(key) and key not in self._nullable:
            raise InputError(f"{self.name(key)} is null. Give it a value.")
        if (value := self.get(key, default)) is _REQUIRED:
            raise InputError(f"{self.name(key)} is missing. Add it to the config.")
        return value

    def has(self, key: str) -> bool:
        return self.get(key) is not None

    def is_null(self, key: str) -> bool:
        return not self.has(key) and key in self._values

    def whole(self, key: str, default: int = _REQUIRED, *, least: int = 1, most: int) -> int:
        return whole_number(self._expected(key, default), self.name(key), least, most)

    def real(self, key: str, default: float = _REQUIRED, *, least: float, most: float) -> float:
        return real_number(self._expected(key, default), self.name(key), least, most)

    def flag(self, key: str, default: bool) -> bool:
        value = self._expected(key, default)
        if not isinstance(value, bool):
            raise InputError(f"{self.name(key)} must be true or false, not {value!r:.80}.")
        return value

    def choice(self, key: str, known: Collection[str], default: str = _REQUIRED) -> str:
        return one_of(self._expected(key, default), self.name(key), known)

    def table(self, key: str) -> "Settings":
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise InputError(f"{self.name(key)} must be a JSON object, not {value!r:.80}.")
        return Settings(value, self._nullable, f"{self.name(key)}.")

    def require(self, **supported: Any) -> None:
        """Refuses these keys unless they are absent or have the one value that is supported."""
        for key, value in supported.items():
            if (given := self.get(key, value)) != value:
                raise InputError(
                    f"{self.name(key)} is {given!r:.80}, which meshplan's decoder does not support. "
                    "Trace the model's own code with planner.trace instead."
                )

    def refuse_unread(self, may_matter: re.Pattern[str], harmless: re.Pattern[str] | None = None) -> None:
        """Refuses a key that nothing has read, if its name says that it may matter or looks like a misspelling."""
        absent = sorted(self._read - self._values.keys())
        for key, value in self._values.items():
            if key in self._read or value is None or (harmless and harmless.fullmatch(key)):
                continue
            meant = get_close_matches(key.lower(), absent, n=1, cutoff=0.85)
            if meant or may_matter.search(key):
                raise InputError(
                    f"{self.name(key)} is not a setting that meshplan knows for this model, and it may change the "
                    f"result. {suggest(key, meant) if meant else 'If it does not, remove it from the config.'}"
                )


def one_of(value: Any, what: str, known: Collection[str]) -> str:
    if not isinstance(value, str) or value not in known:
        raise InputError(f"{what} is {value!r:.80}, which is not supported. Choose from: {', '.join(known)}.")
    return value
