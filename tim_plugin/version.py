"""The version: the release and the commit, as in 0.2.0+g1a2b3c4d5e, by which a run's nodes are told apart.

It holds no count of commits and no tag, so that a shallow clone, a full one and an archive of one commit agree.
setuptools runs this file by itself as it builds, so it imports nothing of the package.
"""

import subprocess
from importlib.metadata import PathDistribution
from pathlib import Path

_RELEASE = "0.2.0"
# `git archive` puts the commit here, as .gitattributes tells it to.
_ARCHIVED_COMMIT = "$Format:%H$"
_COMMIT_DIGITS = 10


def _find_version(root: Path) -> str:
    """`root` holds the package: it is a checkout, an unpacked archive, or a folder that pip has installed into."""
    if installs := list(root.glob("tim_plugin-*.dist-info")):  # `pip install --target` leaves the older ones
        return PathDistribution(max(installs, key=lambda folder: folder.stat().st_mtime)).version
    if commit := _checked_out_commit(root):
        return f"{_RELEASE}+g{commit[:_COMMIT_DIGITS]}"
    if not _ARCHIVED_COMMIT.startswith("$"):
        return f"{_RELEASE}+g{_ARCHIVED_COMMIT[:_COMMIT_DIGITS]}"
    if (root / "PKG-INFO").is_file():  # a source distribution
        return PathDistribution(root).version
    return f"{_RELEASE}+unknown"


def _checked_out_commit(root: Path) -> str | None:
    """This is asked at each import, since an editable install's own metadata is stale after a `git pull`."""
    if not (root / ".git").exists():
        return None
    # Given the folder, git also answers in a checkout that another user owns, as one in a container often is.
    command = ["git", f"--git-dir={root / '.git'}", "rev-parse", "--verify", "HEAD"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


__version__ = _find_version(Path(__file__).resolve().parents[1])
