"""Name the cause of the mismatch in a capture."""

import argparse
import json
from pathlib import Path

import torch

from tim_plugin.doctor import comparison
from tim_plugin.doctor.diagnosis import diagnose
from tim_plugin.doctor.output import read_output
from tim_plugin.doctor.report import page, terminal
from tim_plugin.doctor.rescore.models import load_reference, load_tokenizer
from tim_plugin.errors import TimError


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    """Those that `tim calibrate` has too."""
    add = parser.add_argument
    add("capture", metavar="CAPTURE", type=Path, help="a run's folder, a capture, or a dump of slime, NeMo-RL or veRL")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="default: %(default)s")
    add("--trust-remote-code", action="store_true", help="run the code in the model's repository")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--step", metavar="N", type=int, help="look at this step alone")
    add("--model", metavar="M", help="the trainer's checkpoint at a captured step, to test each cause by rescoring")
    add("--earlier", metavar="M", nargs="+", action="extend", default=[], help="older checkpoints that a side may hold")
    add("--json", action="store_true", help="print JSON in place of the summary")
    add("--html", metavar="FILE", type=Path, help="write a self-contained report")
    add("--tokenizer", metavar="M", help="show tokens as text in the report (default: that of --model)")
    add_shared_arguments(parser)
    add("other", metavar="OTHER", type=Path, nargs="?", help="a second run, to set beside the first")
    parser.set_defaults(device="auto" if torch.cuda.device_count() > 1 else parser.get_default("device"))


def run(args: argparse.Namespace) -> int:
    """0 when healthy, and 1 with findings. Unusable input raises `TimError`."""
    if args.earlier and not args.model:
        raise TimError("--earlier needs --model, the checkpoint that the trainer held")
    for path in filter(None, (args.capture, args.other)):
        if not path.exists():
            raise TimError(f"cannot read {path}: No such file or directory")
    if args.other:
        return _compare(args)
    if args.html and (args.html.is_dir() or not args.html.parent.is_dir()):
        raise TimError(f"cannot write {args.html}: --html needs a file in a folder that exists")
    if args.html and args.html.exists() and args.html.samefile(args.capture):
        raise TimError(f"--html {args.html} would overwrite the capture")
    source = args.html and (args.tokenizer or args.model)
    tokenizer = load_tokenizer(source, args.trust_remote_code) if source else None
    if source and args.tokenizer and tokenizer is None:
        raise TimError(f"--tokenizer {args.tokenizer} has no tokenizer that transformers can load")
    reference = load_reference(args.model, args.earlier, args.device, args.trust_remote_code) if args.model else None
    diagnosis = diagnose(read_output(args.capture, args.step), reference)
    if args.html:
        try:
            args.html.write_text(page.render(diagnosis, str(args.capture), tokenizer), "utf-8", "replace")
        except OSError as error:
            raise TimError(f"cannot write {args.html}: {error.strerror}") from None
    print(json.dumps(diagnosis.as_json(), indent=2, allow_nan=False) if args.json else terminal.summary(diagnosis))
    return 0 if diagnosis.healthy else 1


def _compare(args: argparse.Namespace) -> int:
    if args.model or args.html:
        raise TimError("--model and --html are for one run. Leave them out, or pass one capture")
    paths = args.capture, args.other
    runs = [diagnose(read_output(path, args.step)) for path in paths]
    if args.json:
        sides = [run.as_json() | {"settings": comparison.settings(run)} for run in runs]
        result = {"verdict": comparison.verdict(runs), "differing": comparison.differing(runs), "runs": sides}
        print(json.dumps(result, indent=2, allow_nan=False))
    else:
        print(terminal.side_by_side(runs, list(map(str, paths))))
    return 0 if all(run.healthy for run in runs) else 1
