from importlib.util import find_spec

import pytest
from hypothesis import settings

from tim_plugin.corrections import registry

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
collect_ignore = [] if find_spec("trl") else ["adapters/trl"]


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
