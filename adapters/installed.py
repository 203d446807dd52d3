"""The version of an engine, read without importing it."""

from importlib import metadata

from packaging.version import Version

# A driver may lack the engine that its workers have. They are then taken to have the one that veRL pins.
_PINNED = {"vllm": "0.24.0", "sglang": "0.5.12"}


def installed_before(engine: str, release: str) -> bool:
    """A development build counts as the release that it leads to."""
    try:
        version = metadata.version(engine)
    except metadata.PackageNotFoundError:
        version = _PINNED[engine]
    return Version(Version(version).base_version) < Version(release)
