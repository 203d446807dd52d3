"""The error and the warning that the plugin raises."""

import difflib
from collections.abc import Iterable


class TimError(ValueError):
    """A setting or an input that cannot be used. The message says what to change."""


class TimWarning(UserWarning):
    """A batch was processed, but training on such batches is unlikely to work."""


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, and all of them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{hint}Known: {', '.join(names) or 'none'}."
