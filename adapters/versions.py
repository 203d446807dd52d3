"""Refuses a version of a framework that the adapters have not been tested with."""

import os

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from tim_plugin.errors import TimError


def is_release(version: str, release: str) -> bool:
    """Whether `version` is `release`, or a later build or patch of it."""
    try:
        return Version(version) in SpecifierSet(f">={release},=={release}.*", prereleases=True)
    except InvalidVersion:
        return False


def require_release(name: str, version: str, release: str) -> None:
    allow = f"TIM_ALLOW_UNTESTED_{name.upper()}"
    if not is_release(version, release) and os.environ.get(allow) != "1":
        raise TimError(
            f"{name} {version} is installed, and this release supports {release}. "
            f"Run `pip install '{name.lower()}=={release}.*'`, or set {allow}=1 on every node to try it anyway."
        )
