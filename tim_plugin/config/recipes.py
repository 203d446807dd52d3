"""Reads recipes where there is no Hydra to do it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

import tim_recipes
from tim_plugin.config.schema import TimConfig, parse_config
from tim_plugin.errors import TimError, suggest

Recipe = str | Path | Mapping[str, Any]
_MAX_BYTES = 1 << 20
_MAX_DEPTH = 16


def built_in_recipes() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for folder in tim_recipes.__path__ for path in Path(folder).glob("*.yaml")))


def load_recipes(recipes: Recipe | Sequence[Recipe]) -> TimConfig:
    """Each is a built-in name, a YAML file or the settings themselves. Later ones win."""
    block: dict[str, Any] = {}
    for recipe in [recipes] if isinstance(recipes, str | Path | Mapping) else recipes:
        block = _merged(block, _settings(recipe, None, 0), 0)
    if block.pop("auto", False):
        raise TimError("the recipe auto reads a veRL launch, and there is none here. Name one, such as dense or tis")
    return parse_config(block)


def _settings(recipe: object, folder: Path | None, depth: int) -> dict[str, Any]:
    if not isinstance(recipe, Mapping):
        path = _find(str(recipe), folder)
        recipe, folder = _read(path), path.parent
    own: Any = dict(recipe)
    block: dict[str, Any] = {}
    bases = own.pop("defaults", [])
    if depth > _MAX_DEPTH or not isinstance(bases, list):
        raise TimError(f"a recipe's defaults must be a list of other recipes, at most {_MAX_DEPTH} deep")
    own = own["tim"] if list(own) == ["tim"] and isinstance(own["tim"], Mapping) else own
    for base in bases if "_self_" in bases else [*bases, "_self_"]:
        block = _merged(block, own if base == "_self_" else _settings(base, folder, depth + 1), 0)
    return block


def _find(name: str, folder: Path | None) -> Path:
    if name.endswith((".yaml", ".yml")):
        return (folder or Path()) / Path(name).expanduser()
    if name in (known := built_in_recipes()):
        return known[name]
    if folder and (folder / f"{name}.yaml").is_file():
        return folder / f"{name}.yaml"
    raise TimError(f"no recipe {name!r}. {suggest(name, known)} The name of a file ends in .yaml.")


def _read(path: Path) -> Mapping[str, Any]:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is over {_MAX_BYTES} bytes")
        settings = yaml.safe_load(path.read_bytes()) or {}
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise TimError(f"cannot read the recipe {path}: {error}") from None
    if not isinstance(settings, Mapping):
        raise TimError(f"the recipe {path} holds a {type(settings).__name__}; expected keys and values")
    return settings


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any], depth: int) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping) and depth < _MAX_DEPTH
        merged[key] = _merged(base[key], value, depth + 1) if nested else value
    return merged


def refuse_keys(config: TimConfig, framework: str, reasons: Mapping[str, str]) -> None:
    """Raise for the first of these keys that is not at its default."""
    defaults = TimConfig.model_validate({})
    for key, reason in reasons.items():
        if getattr(config, key) != getattr(defaults, key):
            raise TimError(f"tim's {key} is not supported in {framework}: {reason}. Take it out of the recipe")
