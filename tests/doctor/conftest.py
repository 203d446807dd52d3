import json

import pytest

from tests.fixtures.doctor import models
from tim_plugin.cli import main


@pytest.fixture(scope="session")
def dense():
    return models.train("qwen3", steps=60)


@pytest.fixture(scope="session")
def moe():
    return models.train("mixtral", steps=60)


@pytest.fixture
def as_if_large(monkeypatch):
    """A checkpoint is then held in its own type."""
    monkeypatch.setattr("tim_plugin.doctor.rescore.models._HELD_IN_FLOAT32", 0)


@pytest.fixture
def tim(capsys):
    """Runs a command with --json. Returns its exit code, and its result or its error."""

    def run(*arguments):
        capsys.readouterr()
        code = main([*map(str, arguments), "--json"])
        output = capsys.readouterr()
        return code, output.err if code == 2 else json.loads(output.out)

    return run
