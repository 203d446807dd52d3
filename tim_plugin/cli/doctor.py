"""Name the cause of the mismatch in a capture, or say from a log when a run turned and what moved first."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import torch

from tim_plugin.cli.paths import require_output_file
from tim_plugin.doctor import comparison
from tim_plugin.doctor.checkpoints import Checkpoints
from tim_plugin.doctor.diagnosis import RunOutput, diagnose
from tim_plugin.doctor.logs import NoLogError, NoMetricsError, RunLog, is_log, read_log
from tim_plugin.doctor.output import read_output
from tim_plugin.doctor.postmortem import examine_log
from tim_plugin.doctor.readers import NoRowsError
from tim_plugin.doctor.report import page, terminal
from tim_plugin.doctor.rescore.models import load_reference, load_tokenizer
from tim_plugin.errors import TimError

_CAPTURES = "a run's folder, a capture, or a dump of slime, NeMo-RL or veRL"


def add_shared_arguments(parser: argparse.ArgumentParser, inputs: str = _CAPTURES) -> None:
    """Adds the arguments that `tim calibrate` has too."""
    add = parser.add_argument
    add("capture", metavar="CAPTURE", type=Path, help=inputs)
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
    add("--checkpoints", metavar="FOLDER", type=Path, help="where the run's global_step_N are, if not with its log")
    add("--run", metavar="NAME", help="the run to read from a W&B chart that has several")
    add_shared_arguments(parser, f"{_CAPTURES}; or veRL's console log, JSON Lines, TensorBoard events or W&B CSV")
    add("other", metavar="OTHER", type=Path, nargs="?", help="a second run, to compare with the first")
    parser.set_defaults(device="auto" if torch.cuda.device_count() > 1 else parser.get_default("device"))


def run(args: argparse.Namespace) -> int:
    """Returns 0 when nothing is found, and 1 otherwise. Unusable input raises `TimError`."""
    if args.earlier and not args.model:
        raise TimError("--earlier needs --model, the checkpoint that the trainer held")
    for path in filter(None, (args.capture, args.other)):
        if not path.exists():
            raise TimError(f"cannot read {path}: No such file or directory")
    if args.other:
        return _compare(args)
    require_output_file("--html", args.html)
    if args.html and args.html.exists() and args.html.samefile(args.capture):
        raise TimError(f"--html {args.html} would overwrite the capture")
    checkpoints = _given_checkpoints(args.checkpoints)
    source = args.html and (args.tokenizer or args.model)
    tokenizer = load_tokenizer(source, args.trust_remote_code) if source else None
    if source and args.tokenizer and tokenizer is None:
        raise TimError(f"--tokenizer {args.tokenizer} has no tokenizer that transformers can load")
    if args.model:
        reference = load_reference(args.model, args.earlier, args.device, args.trust_remote_code)
    else:
        reference = None
    output = _read(args.capture, args.step, args.run)
    if isinstance(output, RunLog):
        return _postmortem(args, output, checkpoints)
    diagnosis = diagnose(replace(output, checkpoints=checkpoints or output.checkpoints), reference)
    if args.html:
        _write(args.html, page.render(diagnosis, str(args.capture), tokenizer))
    if args.json:
        print(json.dumps(diagnosis.as_json(), indent=2, allow_nan=False))
    else:
        print(terminal.summary(diagnosis))
    return 0 if diagnosis.healthy else 1


def _read(path: Path, step: int | None, run: str | None) -> RunOutput | RunLog:
    """A folder's logs are read only if it has neither a record nor a capture."""
    if is_log(path):
        try:
            return read_log(path, run)
        except NoLogError as no_log:
            return _read_capture_instead(path, step, no_log)
    try:
        return read_output(path, step)
    except NoRowsError as no_rows:
        try:
            return read_log(path, run)
        except NoLogError:
            raise no_rows from None
        except NoMetricsError as no_metrics:
            raise TimError(f"{no_rows} {no_metrics}") from None


def _read_capture_instead(path: Path, step: int | None, no_log: NoLogError) -> RunOutput:
    try:
        output = read_output(path, step)
    except TimError as no_capture:
        raise TimError(f"{no_log}. It is not a capture either: {no_capture}") from None
    if not output.stats.rows:
        raise TimError(" ".join([f"{no_log}, and holds no trajectory with a sampled token.", *output.notes]))
    return output


def _postmortem(args: argparse.Namespace, log: RunLog, checkpoints: Checkpoints | None) -> int:
    if args.model or args.step is not None:
        raise TimError(f"--model and --step need a capture, and {args.capture} has only a log. Leave them out")
    postmortem = examine_log(log, checkpoints)
    if args.html:
        if args.html.exists() and any(map(args.html.samefile, log.paths)):
            raise TimError(f"--html {args.html} would overwrite the log")
        _write(args.html, page.render_postmortem(postmortem, str(args.capture)))
    if args.json:
        print(json.dumps(postmortem.as_json(), indent=2, allow_nan=False))
    else:
        print(terminal.postmortem_summary(postmortem))
    return 1 if postmortem.has_trouble else 0


def _given_checkpoints(folder: Path | None) -> Checkpoints | None:
    checkpoints = Checkpoints.find(folder) if folder else None
    if folder and not checkpoints:
        raise TimError(f"--checkpoints {folder} is not a folder that holds a global_step_N")
    return checkpoints


def _write(path: Path, html: str) -> None:
    try:
        path.write_text(html, "utf-8", "replace")
    except OSError as error:
        raise TimError(f"cannot write {path}: {error.strerror}") from None


def _compare(args: argparse.Namespace) -> int:
    if args.model or args.html:
        raise TimError("--model and --html are for one run. Leave them out, or pass one capture")
    paths = args.capture, args.other
    runs = []
    for path in paths:
        output = _read(path, args.step, args.run)
        if isinstance(output, RunLog):
            raise TimError(f"{path} has only a log, and logs are not compared. Put the logs of one run in a folder")
        runs.append(diagnose(output))
    if args.json:
        sides = [run.as_json() | {"settings": comparison.settings(run)} for run in runs]
        result = {"verdict": comparison.verdict(runs), "differing": comparison.differing(runs), "runs": sides}
        print(json.dumps(result, indent=2, allow_nan=False))
    else:
        print(terminal.side_by_side(runs, list(map(str, paths))))
    return 0 if all(run.healthy for run in runs) else 1
