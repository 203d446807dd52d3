"""The oldest transformers that works: one number in the code and the package's metadata, which veRL's range meets."""

from importlib import metadata
from pathlib import Path

import pytest
import tomllib
from packaging.requirements import Requirement
from packaging.version import Version

from tests.align.models import tiny
from tim_plugin import TimError, generate, make_exact
from tim_plugin.hf.loading import OLDEST_TRANSFORMERS, load_model


def specifiers(requirements):
    return [
        each.specifier for each in map(Requirement, requirements) if each.name == "transformers" and not each.marker
    ]


def test_the_extras_declare_it_and_verl_allows_nothing_older():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    declared = specifiers(each for extra in project["optional-dependencies"].values() for each in extra)
    assert set(map(str, declared)) == {f">={OLDEST_TRANSFORMERS}"}
    [allowed] = specifiers(metadata.requires("verl"))
    [oldest] = [Version(each.version) for each in allowed if each.operator == ">="]
    assert oldest >= Version(OLDEST_TRANSFORMERS)


@pytest.mark.parametrize("use", [make_exact, lambda model: generate(model, [[5]], 1)])
def test_an_older_one_is_named(use, monkeypatch):
    model = tiny("llama")
    monkeypatch.setattr("transformers.__version__", "5.3.0")
    with pytest.raises(TimError, match=r"transformers 5\.3\.0 is too old: pip install 'transformers>=5\.4'"):
        use(model)
    monkeypatch.setattr("transformers.__version__", "5.4.0")
    use(model)


def test_a_command_names_it_before_it_loads_a_model(tiny_moe, monkeypatch):
    monkeypatch.setattr("transformers.__version__", "4.51.0")
    with pytest.raises(TimError, match=r"4\.51\.0 is too old"):
        load_model(tiny_moe, "auto")
