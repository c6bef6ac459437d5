"""The errors that a user can cause and mend."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad input. The message names the cause and the remedy."""


class DoesNotFitError(InputError):
    """No plan keeps the model within the devices' memory."""


def suggest(given: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or lists the names when none is near."""
    names = sorted(known)
    if nearest := get_close_matches(given.lower(), names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    shown = ", ".join(names[:20])
    return f"Choose from: {shown}{', ...' if len(names) > 20 else ''}."
