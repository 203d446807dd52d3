"""The one way in which the version of another package is compared with a release."""

from packaging.version import InvalidVersion, Version


def is_before(version: str, release: str) -> bool:
    """A version that cannot be read is taken for a recent fork's. "1.2.dev" lets in the builds that lead to 1.2."""
    try:
        return Version(version) < Version(release)
    except InvalidVersion:
        return False
