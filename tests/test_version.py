"""Each way of getting the code gives the version of its commit."""

import os
import shutil
import subprocess
import sys
import tarfile

import pytest

from tests.launcher import ROOT, pip

FILES = ("pyproject.toml", "README.md", "LICENSE", ".gitattributes", ".gitignore")
PACKAGES = ("tim_plugin", "adapters", "recipes", "hydra_plugins")


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *identity, *map(str, arguments)], cwd=folder, text=True).strip()


def version_in(folder, **variables):
    """With no other copy of the package on the path."""
    command = [sys.executable, "-S", "-c", "import tim_plugin; print(tim_plugin.__version__)"]
    return subprocess.check_output(command, cwd=folder, text=True, env=os.environ | variables).strip()


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    """A repository with two commits and no tags."""
    folder = tmp_path_factory.mktemp("origin")
    for name in FILES:
        shutil.copy(ROOT / name, folder)
    for name in PACKAGES:
        shutil.copytree(ROOT / name, folder / name)
    git(folder, "init", "-q")
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "First")
    git(folder, "commit", "-qm", "Second", "--allow-empty")
    return folder


@pytest.fixture
def clone(origin, tmp_path):
    git(tmp_path, "clone", "-q", origin, "clone")
    return tmp_path / "clone"


def test_a_checkout_follows_its_commit(origin, clone):
    git(clone, "reset", "-q", "--hard", "HEAD~")
    older = version_in(clone)
    git(clone, "pull", "-q")
    assert version_in(clone) != older
    assert version_in(clone).endswith(f"+g{git(origin, 'rev-parse', 'HEAD')[:10]}")


def test_an_install_from_a_shallow_clone_has_the_same_version(origin, tmp_path):
    git(tmp_path, "clone", "-q", "--depth=1", origin.as_uri(), "shallow")
    pip(tmp_path, "install", "--target", tmp_path / "site", tmp_path / "shallow")
    assert version_in(tmp_path / "site") == version_in(origin)


def test_so_has_an_archive(origin, tmp_path):
    git(origin, "archive", "-o", tmp_path / "source.tar", "HEAD")
    with tarfile.open(tmp_path / "source.tar") as archive:
        archive.extractall(tmp_path / "source")
    assert version_in(tmp_path / "source") == version_in(origin)


def test_so_has_an_install_from_a_source_distribution(clone, tmp_path):
    build = "from setuptools.build_meta import build_sdist; build_sdist('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=clone, check=True, capture_output=True)
    pip(tmp_path, "install", "--target", tmp_path / "site", *clone.glob("dist/*.tar.gz"))
    assert version_in(tmp_path / "site") == version_in(clone)


def test_without_git_it_imports_and_takes_no_other_repository_s_commit(clone):
    assert version_in(clone, PATH="").endswith("+unknown")
    shutil.copytree(clone / "tim_plugin", clone / "vendored" / "tim_plugin")
    assert version_in(clone / "vendored").endswith("+unknown")
