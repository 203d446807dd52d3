"""The `tim` command."""

import argparse
import importlib
import os
import sys
import traceback
from collections.abc import Sequence

from tim_plugin.cli.process import tune_process
from tim_plugin.errors import TimError
from tim_plugin.version import __version__

# Each is a module here, with `add_arguments` and `run`. Only the chosen one is imported, since most need torch.
_COMMANDS = {
    "demo": "Train with the real veRL on this machine's CPU, and plot reward and mismatch.",
    "probe": "Measure a model's mismatch, and what each fix removes, before training.",
    "proxy": "Serve OpenAI's chat API in front of an engine, and record the exact token ids that it samples.",
    "doctor": "Name the cause of a mismatch from a run's captures, or say from its log when and how it collapsed.",
    "locate": "Name the first module whose output differs between two models.",
    "calibrate": "Propose a TIS bound and a rejection threshold from a capture, as overrides to paste.",
    "recipes": "List the recipes and what each sets.",
    "env": "Show versions, and which features this environment supports.",
}
_COMPUTING = ("probe", "doctor", "locate", "calibrate")
# 0 and 1 are a command's verdicts, so an error of our own must not exit with Python's 1.
_UNUSABLE_INPUT = 2
_CRASHED = 3
_INTERRUPTED = 130
_PIPE_CLOSED = 141


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tim", description="Measure and correct training-inference mismatch.")
    parser.add_argument("--version", action="version", version=f"tim-plugin {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary, description=summary, add_help=False)
    name = parser.parse_known_args(argv)[0].command
    if name in _COMPUTING:
        tune_process(keeps_memory=name in ("doctor", "calibrate"))
    try:
        module = importlib.import_module(f"{__name__}.{name}")
        commands.choices[name].add_argument("-h", "--help", action="help", help="show this help message and exit")
        module.add_arguments(commands.choices[name])
        code = module.run(parser.parse_args(argv))
        sys.stdout.flush()
        return code
    except TimError as error:
        print(f"tim {name}: {error}", file=sys.stderr)
        return _UNUSABLE_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # as under `| head`. Python flushes once more as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except Exception:
        traceback.print_exc()
        print(f"tim {name}: this is a bug in tim-plugin, and says nothing about your run.", file=sys.stderr)
        return _CRASHED
