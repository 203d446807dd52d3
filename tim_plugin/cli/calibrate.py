"""Propose a TIS bound and a rejection threshold from a capture, as overrides to paste."""

import argparse
import json
import sys
from dataclasses import asdict

from tim_plugin.cli.doctor import add_shared_arguments
from tim_plugin.doctor.calibrate.calibration import Calibrator
from tim_plugin.doctor.calibrate.gradient_error import format_ranking
from tim_plugin.doctor.calibrate.ranking import StepSample
from tim_plugin.doctor.diagnosis import diagnose
from tim_plugin.doctor.judge import is_bug
from tim_plugin.doctor.output import read_output
from tim_plugin.doctor.report import terminal
from tim_plugin.doctor.rescore.models import load_reference
from tim_plugin.errors import TimError

# Below this, a share as small as a budget is a matter of a few rows.
_FEW_ROWS = 200
# One step's share of rejections is this far above the budget only by a rare chance.
_UNEVEN = 0.4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--budget", type=share, default=0.05, help="the most that may be dropped, as 0.05 or 5%% (default: 5%%)")
    add("--json", action="store_true", help="print JSON in place of the tables")
    add("--force", action="store_true", help="propose even if the capture shows a bug")
    add("--model", metavar="M", help="the trainer's checkpoint, to rank corrections by the error of their gradient")
    add("--step", type=int, help="the captured step that --model was about to train on (default: the latest)")
    add_shared_arguments(parser)


def share(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def run(args: argparse.Namespace) -> int:
    """Returns 0 with a proposal, and 1 if the run shows a bug, which no threshold should hide."""
    if args.step is not None and not args.model:
        raise TimError("--step needs --model")
    calibrator = Calibrator()
    sample = StepSample(args.step)
    output = read_output(args.capture, watch=lambda rows: sample.watch(calibrator.watch(rows)))
    stats = output.stats
    notes = output.notes
    if not stats.rows and output.record.launches:
        raise TimError(f"{args.capture} holds no capture. A run saves them with ++tim.capture.dir=FOLDER")
    if stats.rows and not stats.is_compared:
        raise TimError(f"{stats.sample[0].where}: trainer_log_probs is missing, and thresholds need both sides")
    findings = diagnose(output).findings
    calibration = calibrator.propose(args.budget)
    bugs = list(filter(is_bug, findings))
    notes += [f"The capture shows {found.cause}. {found.evidence} Fix: {found.fix}" for found in findings]
    if calibration.rows < _FEW_ROWS:
        notes.append(f"This is based on only {calibration.rows} trajectories, so other batches may drop more or less.")
    step, lost = calibrator.hardest_hit(calibration.rejection.threshold) or (None, 0.0)
    if lost > args.budget + _UNEVEN:
        notes.append(
            f"The mismatch changes from step to step: this threshold would reject {lost:.0%} of step {step}. "
            "Use the TIS bound alone, or calibrate on the steps with the largest k3."
        )
    overrides = [] if bugs and not args.force else calibration.overrides
    ranking = None
    if args.model and overrides:
        reference = load_reference(args.model, (), args.device, args.trust_remote_code)
        if any(reference.media_ids.intersection(row.token_ids.tolist()) for row in sample.rows):
            raise TimError("corrections are not ranked on rows that hold images. Leave out --model")
        ranking = sample.rank(reference.model, calibration)
    for note in notes:
        print(terminal.printable(note), file=sys.stderr)
    if args.json:
        ranked = {"ranking": asdict(ranking)} if ranking else {}
        print(json.dumps(asdict(calibration) | ranked | {"overrides": overrides, "notes": notes}, indent=2))
    elif overrides:
        tables = [terminal.candidates(calibration), *([format_ranking(ranking)] if ranking else [])]
        print(*tables, " ".join(overrides), sep="\n\n")
    else:
        print(f"No proposal: a correction would hide {bugs[0].cause}, which is a bug. Fix it first, or pass --force.")
    return 0 if overrides else 1
