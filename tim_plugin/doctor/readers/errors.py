"""The error for input that is sound, but holds nothing to read."""

from tim_plugin.errors import TimError


class NoRowsError(TimError):
    """A folder has no readable trajectory, or a file is of a kind that has none."""
