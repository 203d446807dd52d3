"""The `tim` command."""

import argparse
import sys
from collections.abc import Sequence

from tim_plugin import TimError, __version__
from tim_plugin.cli import calibrate, demo, doctor, env, probe, proxy, recipes

_COMMANDS = {
    module.__name__.rpartition(".")[2]: module for module in (demo, probe, proxy, doctor, calibrate, recipes, env)
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tim", description="Measure and correct training-inference mismatch.")
    parser.add_argument("--version", action="version", version=f"tim-plugin {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(argv)
    try:
        return _COMMANDS[args.command].run(args)
    except TimError as error:
        print(f"tim {args.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
