"""Name the first module whose output differs between two models."""

import argparse
import json
from dataclasses import asdict
from itertools import islice
from pathlib import Path

import torch

from tim_plugin import Trajectory, generate, locate
from tim_plugin.cli.probe import load_prompts
from tim_plugin.doctor.readers import read_rows
from tim_plugin.doctor.report.terminal import printable
from tim_plugin.errors import TimError
from tim_plugin.hf.loading import load_model

_TYPES = ("auto", "bfloat16", "float16", "float32")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("engine", metavar="ENGINE", help="a Hugging Face model or a checkpoint of veRL, as the engine holds it")
    add("trainer", metavar="TRAINER", nargs="?", help="the same, as the trainer holds it (default: ENGINE)")
    add("--engine-dtype", choices=_TYPES, default="auto", help="default: the checkpoint's")
    add("--trainer-dtype", choices=_TYPES, default="auto", help="default: the checkpoint's")
    tokens = parser.add_mutually_exclusive_group().add_argument
    tokens("--capture", metavar="FILE", type=Path, help="take the tokens from this capture, and sample none")
    tokens("--prompts", metavar="FILE", type=Path, help="one prompt a line, as text or as JSON Lines")
    add("--sequences", type=int, default=8, help="how many rows to sample or read (default: 8)")
    add("--max-new-tokens", type=int, default=32, help="the longest completion (default: 32)")
    add("--json", action="store_true", help="print JSON in place of the picture")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="default: %(default)s")
    add("--trust-remote-code", action="store_true", help="run the code in the model's repository")


def run(args: argparse.Namespace) -> int:
    """0 when only rounding differs, and 1 with a module. Unusable input raises `TimError`."""
    if min(args.sequences, args.max_new_tokens) < 1:
        raise TimError("--sequences and --max-new-tokens must be at least 1")
    rows = list(islice(read_rows(args.capture, []), args.sequences)) if args.capture else []
    engine, trainer = (
        load_model(name, dtype, args.device, args.trust_remote_code)
        for name, dtype in ((args.engine, args.engine_dtype), (args.trainer or args.engine, args.trainer_dtype))
    )
    trajectories = [Trajectory(row.token_ids.tolist(), row.mask.tolist(), row.rollout.tolist()) for row in rows]
    if not args.capture:
        prompts = load_prompts(args.engine, args.prompts, args.sequences, args.trust_remote_code)
        trajectories = generate(engine, prompts, args.max_new_tokens)
    found = locate(engine, trainer, trajectories)
    print(json.dumps(asdict(found), indent=2) if args.json else printable(str(found)))
    return 0 if found.module is None else 1
