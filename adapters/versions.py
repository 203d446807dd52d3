"""Which versions of a framework the adapters run on."""

import os
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from tim_plugin.errors import TimError
from tim_plugin.releases import is_before


def is_release(version: str, release: str) -> bool:
    """Returns whether `version` is `release`, or a later build or patch of it."""
    try:
        return Version(version) in SpecifierSet(f">={release},=={release}.*", prereleases=True)
    except InvalidVersion:
        return False


def require_release(name: str, version: str, *releases: str) -> None:
    """`releases` are the supported ones, oldest first."""
    allow = f"TIM_ALLOW_UNTESTED_{name.upper()}"
    if not any(is_release(version, release) for release in releases) and os.environ.get(allow) != "1":
        raise TimError(
            f"{name} {version} is installed, and this release supports {' and '.join(releases)}. "
            f"Run `pip install '{name.lower()}=={releases[-1]}.*'`, or set {allow}=1 on every node to try it anyway."
        )


class Support(NamedTuple):
    """A version from before all the `tested` ones is refused. On any other, the patches' own checks decide."""

    name: str
    tested: tuple[str, ...]
    advised: str

    def refusal(self, version: str) -> str | None:
        allow = f"TIM_ALLOW_UNTESTED_{self.name.upper()}"
        if not is_before(version, f"{self.tested[0]}.dev") or os.environ.get(allow) == "1":
            return None
        return (
            f"{self.name} {version} is installed, and this release needs {self.tested[0]} or later. "
            f"Run `pip install {self.name.lower()}=={self.advised}`, or set {allow}=1 on every node to try it anyway."
        )

    def warning(self, version: str) -> str | None:
        if version.partition("+")[0].replace(".dev0", ".dev") in self.tested:
            return None
        return (
            f"{self.name} {version} is not among the tested versions ({', '.join(self.tested)}). Each patch checks its "
            "target first, and one that does not fit stops the run."
        )
