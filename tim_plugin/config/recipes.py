"""Reads recipes where there is no Hydra to do it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

import tim_recipes
from tim_plugin.config.schema import TimConfig, parse_config
from tim_plugin.errors import TimError, suggest
from tim_plugin.log import logger

Recipe = str | Path | Mapping[str, Any]
_MAX_BYTES = 1 << 20
_MAX_DEPTH = 16
# A recipe's name for messages, and the keys that it sets itself.
Layer = tuple[str, Mapping[str, Any]]


class _Loader(yaml.SafeLoader):
    """PyYAML keeps the last of two equal keys, and drops the first without a word."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            line = key.start_mark.line + 1
            if key.value in lines:
                raise ValueError(f"duplicate key {key.value!r} in lines {lines[key.value]} and {line}. Join the two")
            lines[key.value] = line
        return node


def built_in_recipes() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for folder in tim_recipes.__path__ for path in Path(folder).glob("*.yaml")))


def load_recipes(recipes: Recipe | Sequence[Recipe]) -> TimConfig:
    """Each recipe is a built-in name, a YAML file or the settings themselves. Later ones win."""
    listed = [recipes] if isinstance(recipes, str | Path | Mapping) else recipes
    layers = [layer for recipe in listed for layer in _layers(recipe, None, 0)]
    block: dict[str, Any] = {}
    for _, settings in layers:
        block = _merged(block, settings, 0)
    if block.pop("auto", False):
        raise TimError("the recipe auto reads a veRL launch, and there is none here. Name one, such as dense or tis")
    config = parse_config(block)
    warn_of_bare_keys(layers, block)
    return config


def warn_of_bare_keys(layers: Iterable[Layer], block: Mapping[str, Any]) -> None:
    """YAML reads a bare `tis:` as null, which is off. If nothing had turned it on, its writer likely meant on.

    `block` is what the `layers` come to, with any overrides.
    """
    idle = {key for key, options in _methods(block).items() if options is None}
    if block.get("auto"):
        idle.discard(("corrections", "tis"))
    for source, settings in layers if idle else ():
        for (group, name), options in _methods(settings).items():
            if options is None and (group, name) in idle:
                logger.warning(
                    f"In {source}, {group}.{name} has no value, so it is off, and nothing had turned it on. "
                    f"Write `{name}: true` to turn it on, or `{name}: false` to keep it off."
                )
            if options is not False:
                idle.discard((group, name))


def _methods(settings: Mapping[str, Any]) -> dict[tuple[str, str], object]:
    groups = [group for group in ("corrections", "losses") if isinstance(settings.get(group), Mapping)]
    return {(group, name): options for group in groups for name, options in settings[group].items()}


def _layers(recipe: object, folder: Path | None, depth: int) -> Iterator[Layer]:
    """Yields a recipe and those that it extends, in the order in which they apply."""
    source = "the tim settings"
    if not isinstance(recipe, Mapping):
        path = _find(str(recipe), folder)
        recipe = _read(path)
        folder = path.parent
        source = f"the recipe {path}"
    own: Any = dict(recipe)
    bases = own.pop("defaults", [])
    if depth > _MAX_DEPTH or not isinstance(bases, list):
        raise TimError(f"a recipe's defaults must be a list of other recipes, at most {_MAX_DEPTH} deep")
    if list(own) == ["tim"] and isinstance(own["tim"], Mapping):
        own = own["tim"]
    for base in bases if "_self_" in bases else [*bases, "_self_"]:
        yield from [(source, own)] if base == "_self_" else _layers(base, folder, depth + 1)


def _find(name: str, folder: Path | None) -> Path:
    if name.lower().endswith((".yaml", ".yml")):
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
        settings = yaml.load(path.read_bytes(), _Loader) or {}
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
