"""The version of an engine, read without importing it."""

import os
from importlib import metadata

from tim_plugin.errors import TimError
from tim_plugin.releases import is_before

# A driver may lack the engine that its workers have. They are then taken to have the one that veRL pins.
_PINNED = {"vllm": "0.24.0", "sglang": "0.5.12"}
# The oldest that any supported veRL allows: those of veRL 0.8.0's extras.
_OLDEST = {"vllm": "0.8.5", "sglang": "0.5.8"}
# A build from a clone without tags has a number below this, which says nothing.
_UNTAGGED = "0.2.dev"


def installed_before(engine: str, release: str) -> bool:
    """A development build counts as the release that it leads to."""
    return is_before(_installed(engine), f"{release}.dev")


def require_supported(engine: str) -> None:
    allow = f"TIM_ALLOW_UNTESTED_{engine.upper()}"
    if installed_before(engine, _OLDEST[engine]) and os.environ.get(allow) != "1":
        raise TimError(
            f"{engine} {_installed(engine)} is installed, and no supported veRL runs on a version before "
            f"{_OLDEST[engine]}. Run `pip install {engine}=={_PINNED[engine]}`, or set {allow}=1 on every node to try "
            "it anyway."
        )


def _installed(engine: str) -> str:
    try:
        version = metadata.version(engine)
    except metadata.PackageNotFoundError:
        return _PINNED[engine]
    return _PINNED[engine] if is_before(version, _UNTAGGED) else version
