"""List the recipes and what each sets."""

import argparse
from collections.abc import Iterator
from typing import Any

import yaml
from tabulate import tabulate

from tim_plugin.config.recipes import built_in_recipes
from tim_plugin.errors import TimError, suggest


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
    rows = [
        (name, "\n  ".join([text.splitlines()[0].lstrip("# "), *_settings(yaml.safe_load(text))]))
        for name, text in texts.items()
    ]
    print(tabulate(rows, tablefmt="plain"))
    print("\nUse one as +tim@tim=NAME, or several as '+tim@tim=[NAME,NAME]'. ++tim.KEY=VALUE changes a key.")
    return 0


def _settings(recipe: dict[str, Any]) -> Iterator[str]:
    for key, value in recipe.items():
        if key == "corrections":
            entries = {f"{key}.{name}": options for name, options in value.items()}
        else:
            entries = {key: value}
        for name, setting in entries.items():
            yield yaml.safe_dump({name: setting}, default_flow_style=True, sort_keys=False, width=200).strip()[1:-1]
