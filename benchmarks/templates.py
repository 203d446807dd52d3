"""Public chat templates behind the proxy: is each reply read back whole, and is each prompt the template's own?

Templates are not part of this project, so name folders that hold them, such as trl/chat_templates and llama.cpp's
models/templates.
"""

import argparse
from collections import Counter
from pathlib import Path

from tabulate import tabulate

from tests.fixtures.proxy.templates import (
    DIFFERS,
    OPENING,
    REFUSED,
    SAME,
    sweep,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    outcomes = sweep(parser.parse_args().folders)
    for name, outcome in outcomes.items():
        print(f"{name}: {'tools' if outcome.has_tools else 'no tools'}, {outcome.result}. {outcome.reason[:400]}")
    counts = Counter(outcome[:2] for outcome in outcomes.values())
    rows = [(result, counts[True, result], counts[False, result]) for result in (SAME, OPENING, REFUSED, DIFFERS)]
    print(tabulate(rows, ["", "with tools", "without"], "github"))


if __name__ == "__main__":
    main()
