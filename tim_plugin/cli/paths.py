"""Refuses a path that a command could not write to, before it does the work."""

from pathlib import Path

from tim_plugin.errors import TimError


def require_output_file(option: str, path: Path | None) -> None:
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise TimError(f"cannot write {path}: {option} needs a file in a folder that exists")
