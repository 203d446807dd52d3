"""A diagnosis and a calibration as text for a terminal."""

import textwrap
from collections.abc import Sequence

from tabulate import tabulate

from tim_plugin.doctor.calibrate.calibration import Calibration
from tim_plugin.doctor.diagnosis import REFERENCES, Diagnosis


def printable(text: str) -> str:
    """File names and a file's own text may hold a terminal's escape codes."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)


def summary(diagnosis: Diagnosis) -> str:
    survey, lines = diagnosis.survey, [diagnosis.verdict]
    for number, finding in enumerate(diagnosis.findings, 1):
        lines += ["", f"{number}. {finding.cause}: {finding.caption}"]
        advice = "Try next" if finding.cause == "unknown" else "Fix"
        lines += [_wrapped(finding.evidence, "   "), _wrapped(f"{advice}: {finding.fix}", "   ")]
    lines += ["", f"{survey.rows} trajectories, {survey.sampled} sampled tokens"]
    if metrics := survey.metrics:
        lines.append(
            f"k3 {metrics['tim/k3']:.2e}, mean |d| {metrics['tim/abs_diff_mean']:.2e}, "
            f"max |d| {metrics['tim/abs_diff_max']:.2e}"
        )
        lines.append(f"To pass, k3 may be up to {diagnosis.limit}.")
        lines.append("For scale, k3 of " + "; ".join(f"{name} {k3:.1e}" for name, k3 in REFERENCES.items()))
    lines += map(_wrapped, diagnosis.notes)
    if diagnosis.untested:
        lines += ["", "Not tested:", *(_wrapped(f"- {each}", "  ") for each in diagnosis.untested)]
    return printable("\n".join(lines))


def candidates(calibration: Calibration) -> str:
    clips = [["upper", "tokens clipped", "weight cut", "ESS", "length bias", ""]]
    for clip in calibration.clips:
        cells = f"{clip.upper:g} {clip.clipped:.2%} {clip.cut_weight:.2%} {clip.ess:.3f} {clip.length_bias:+.1%}"
        clips.append([*cells.split(), "<- proposed" * (clip == calibration.clip)])
    rejections = [["threshold", "sequences dropped", "tokens dropped", "ESS", "length bias", ""]]
    for each in calibration.rejections:
        cells = f"{each.threshold:g} {each.sequences:.2%} {each.tokens:.2%} {each.ess:.3f} {each.length_bias:+.1%}"
        rejections.append([*cells.split(), "<- proposed" * (each == calibration.rejection)])
    return "\n\n".join(
        [
            f"{calibration.rows} trajectories, with a budget of {calibration.budget * 100:g}% dropped",
            f"TIS: token weights, clipped above\n{_aligned(clips)}",
            f"Sequence rejection by mean k3, with the proposed TIS\n{_aligned(rejections)}",
            "A negative length bias favours short answers.",
        ]
    )


def _aligned(table: Sequence[Sequence[str]]) -> str:
    return textwrap.indent(tabulate(table, tablefmt="plain", stralign="right", disable_numparse=True), "  ")


def _wrapped(text: str, indent: str = "") -> str:
    # Overrides and paths stay in one piece, to be pasted.
    return textwrap.fill(
        text, 110, initial_indent=indent, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
