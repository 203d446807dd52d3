import os
from importlib.util import find_spec

import pytest
import torch
from hypothesis import settings

from tests.launcher import environment
from tim_plugin.corrections import registry

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
collect_ignore = [] if find_spec("trl") else ["adapters/trl"]
# The models are tiny, and threads that spin while they wait for a busy core make them ten times as slow.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_modifyitems(items):
    """The real runs go first, so that the short tests even out the workers at the end."""
    items.sort(key=lambda item: item.path.parent.name not in ("engines", "runs", "collapse"))


@pytest.fixture
def launcher_environment(tmp_path, monkeypatch):
    """For a test whose subject starts veRL by itself."""
    for name, value in environment(tmp_path).items() - os.environ.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def clean_registries():
    """Forget what a test registers."""
    saved = [(table, dict(table)) for table in (registry.CORRECTIONS, registry.LOSSES)]
    yield
    for table, entries in saved:
        table.clear()
        table.update(entries)


@pytest.fixture(scope="session")
def tiny_moe(tmp_path_factory):
    """The folder of the demo's model."""
    from tim_plugin.cli.demo_task import write_tiny_moe

    folder = tmp_path_factory.mktemp("tiny_moe")
    write_tiny_moe(folder)
    return folder
