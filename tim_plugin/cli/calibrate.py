"""Propose a TIS bound and a rejection threshold from a capture, as overrides to paste."""

import argparse
import json
import sys
from collections.abc import Iterable
from dataclasses import asdict

from tim_plugin.cli.doctor import add_shared_arguments
from tim_plugin.doctor.calibrate.calibration import Calibrator
from tim_plugin.doctor.calibrate.ranking import StepSample
from tim_plugin.doctor.calibrate.yardstick import format_ranking
from tim_plugin.doctor.diagnosis import diagnose
from tim_plugin.doctor.readers import read_rows
from tim_plugin.doctor.report import terminal
from tim_plugin.doctor.rescore.models import load_models
from tim_plugin.doctor.rows import Row
from tim_plugin.doctor.survey import Survey
from tim_plugin.errors import TimError
from tim_plugin.log import progress

# Below this, a share as small as a budget is a matter of a few rows.
_FEW_ROWS = 200
# One step's share of rejections is this far above the budget only by a rare chance.
_UNEVEN = 0.4
# Corrections are meant for rounding and for gaps with no pattern, and non-finite tokens are dropped in any case.
_NO_BUGS = ("precision", "unknown", "non_finite")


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
    notes: list[str] = []
    return propose(progress(read_rows(args.capture, notes), "Reading", "row"), notes, args)


def propose(rows: Iterable[Row], notes: list[str], args: argparse.Namespace) -> int:
    """0 with a proposal, and 1 if the rows show a bug, which no threshold should hide."""
    if args.step is not None and not args.model:
        raise TimError("--step needs --model")
    calibrator, sample = Calibrator(), StepSample(args.step)
    survey = Survey.of(sample.watch(calibrator.watch(rows)))
    if survey.rows and not survey.is_compared:
        raise TimError(f"{survey.sample[0].where}: trainer_log_probs is missing, and thresholds need both sides")
    findings = diagnose(survey).findings
    calibration = calibrator.propose(args.budget)
    bugs = [finding for finding in findings if finding.cause not in _NO_BUGS]
    notes += [f"The capture shows {each.cause}. {each.evidence} Fix: {each.fix}" for each in findings]
    if calibration.rows < _FEW_ROWS:
        notes.append(f"{calibration.rows} trajectories are few, so other batches may drop more or less than this.")
    step, lost = calibrator.hardest_hit(calibration.rejection.threshold) or (None, 0.0)
    if lost > args.budget + _UNEVEN:
        notes.append(
            f"The mismatch changes from step to step: this threshold would reject {lost:.0%} of step {step}. "
            "Use the TIS bound alone, or calibrate on the steps with the largest k3."
        )
    overrides = [] if bugs and not args.force else calibration.overrides
    ranking = None
    if args.model and overrides:
        ranking = sample.rank(load_models(args.model, (), args.device, args.trust_remote_code)[0], calibration)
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
