"""The errors and the warning that the plugin raises."""

import difflib
from collections.abc import Iterable

_MESSAGE_LENGTH = 600


class TimError(ValueError):
    """A setting or an input that cannot be used. The message says what to change."""


class StoppedError(TimError):
    """`guard: stop` has ended the run. The message names the checkpoint to resume from."""

    exit_code = 65


class BrokenJobError(RuntimeError):
    """One of the plugin's calls has left a rank or an engine in a state from which training cannot go on."""


class TimWarning(UserWarning):
    """A batch was processed, but training on such batches is unlikely to work."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns the end of a message about an unknown name: the nearest known one, and all of them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{hint}Known: {', '.join(names) or 'none'}."


def describe(error: BaseException) -> str:
    """Returns an error's type and message on one line. Ray's wrapper, which holds a whole traceback, is taken off."""
    error = getattr(error, "cause", None) or error
    message = " ".join(str(error).split()).rstrip(".")
    return f"{type(error).__name__}: {message[:_MESSAGE_LENGTH]}".removesuffix(": ")
