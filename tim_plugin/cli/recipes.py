"""List the recipes and what each sets."""

import argparse
from collections.abc import Iterator
from typing import Any

import yaml
from tabulate import tabulate

from tim_plugin.config.recipes import built_in_recipes
from tim_plugin.errors import TimError, suggest

_MAIN = ("auto", "monitor", "dense", "moe", "exact", "agent")
_SWITCHES = ("match-quantization", "kept-set", "fp16", "fp32-router")


def recipe_texts() -> dict[str, str]:
    """Returns each built-in recipe's YAML, whose first line is a comment that describes it."""
    return {name: path.read_text("utf-8") for name, path in built_in_recipes().items()}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", help="print this recipe's YAML, as a start for your own")


def run(args: argparse.Namespace) -> int:
    texts = recipe_texts()
    if args.name:
        if args.name not in texts:
            raise TimError(f"no recipe {args.name!r}. {suggest(args.name, texts)}")
        print(texts[args.name], end="")
        return 0
    listed = {*_MAIN, *_SWITCHES}
    groups = {
        "To choose from": _MAIN,
        "One switch each, to add to another": _SWITCHES,
        "Published variants, for comparison": [name for name in texts if name not in listed],
    }
    for heading, names in groups.items():
        print(f"{heading}:")
        print(tabulate([(name, _description(texts[name])) for name in names], tablefmt="plain"), end="\n\n")
    print("Use one as +tim@tim=NAME, or several as '+tim@tim=[NAME,NAME]'. ++tim.KEY=VALUE changes a key.")
    return 0


def _description(text: str) -> str:
    summary = text.splitlines()[0].lstrip("# ")
    return "\n  ".join([summary, *_settings(yaml.safe_load(text))])


def _settings(recipe: dict[str, Any]) -> Iterator[str]:
    for key, value in recipe.items():
        if key == "corrections":
            entries = {f"{key}.{name}": options for name, options in value.items()}
        else:
            entries = {key: value}
        for name, setting in entries.items():
            yield yaml.safe_dump({name: setting}, default_flow_style=True, sort_keys=False, width=200).strip()[1:-1]
