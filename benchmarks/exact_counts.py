"""Prints the launches and bytes of exact mode's decode step on one GPU, beside those of vLLM's stock model."""

import argparse

from tabulate import tabulate

from tests.fixtures.decode_counts import (
    MODELS,
    exact,
    stock,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true", help="list exact mode's launches by kernel")
    args = parser.parse_args()
    rows = []
    for name, shape in MODELS.items():
        for sequences, context in ((8, 1024), (256, 256), (256, 4096)):
            ours = exact(shape, sequences, context)
            theirs = stock(shape, sequences, context)
            launches = (ours.launches.total(), theirs.launches.total())
            rows.append([name, sequences, context, *launches, theirs.moved / 1e9, ours.moved / theirs.moved])
        if args.profile:
            print(name, dict(ours.launches.most_common()))
    headers = ["", "sequences", "context", "launches", "stock's", "stock's GB", "bytes over stock's"]
    print(tabulate(rows, headers, floatfmt=("", "", "", "", "", ".1f", ".3f")))


if __name__ == "__main__":
    main()
