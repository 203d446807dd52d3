"""Runs `tim doctor` on each planted case, keeps its answer, and counts the right and the wrong ones."""

import contextlib
import io
import json
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.doctor.unseen.labels import ANSWER, CAPTURE, LABEL, Label, select
from tim_plugin.cli import main

_SIDES = ("engine", "trainer")
_OF_FAULTS = (
    "named",
    "unknown, with the right side",
    "unknown, with no side",
    "called healthy",
    "wrong side",
    "wrong cause",
    "no answer",
)
_OF_CONTROLS = ("controls with a cause named", "controls not called healthy")
Answer = dict[str, Any]


def score(folder: Path, only: Sequence[str]) -> None:
    names = sorted(path.parent.name for path in folder.glob(f"*/{LABEL}"))
    if not names:
        raise SystemExit(f"{folder} holds no case. Run: python -m benchmarks.doctor.unseen plant {folder}")
    labels = {name: Label.load(folder / name) for name in select(names, only)}
    totals: Counter[str] = Counter()
    print("| report | planted side | right causes | answer | counted as | seconds |\n|---|---|---|---|---|---|")
    for name, label in labels.items():
        started = time.perf_counter()
        answer = _ask(folder / name, label)
        seconds = time.perf_counter() - started
        (folder / name / ANSWER).write_text(json.dumps(answer, indent=2))
        counted = outcomes(label, answer)
        totals.update(counted)
        cells = [label.report, label.side or "", ", ".join(label.causes), _describe(answer), "; ".join(counted)]
        print(f"| {' | '.join(cells)} | {seconds:.0f} |", flush=True)
    controls = sum(label.side is None for label in labels.values())
    print()
    for kinds, count in ((_OF_FAULTS, len(labels) - controls), (_OF_CONTROLS, controls)):
        for kind in kinds:
            print(f"{kind}: {totals[kind]} of {count}")


def outcomes(label: Label, answer: Answer) -> list[str]:
    """The totals that an answer counts in. One that is named can be wrong too, by a later finding."""
    findings = answer.get("findings", [])
    causes = [finding["cause"] for finding in findings if finding["cause"] != "unknown"]
    if label.side is None:
        holds = {"controls with a cause named": bool(causes), "controls not called healthy": not answer.get("healthy")}
    elif "exit_code" in answer:
        holds = {"no answer": True}
    elif answer["healthy"]:
        holds = {"called healthy": True}
    else:
        first = findings[0] if findings else {"cause": "unknown"}
        has_side = first.get("side") in _SIDES
        has_right_side = first.get("side") == label.side
        sides = [finding["side"] for finding in findings if finding.get("side") in _SIDES]
        holds = {
            "named": first["cause"] in label.causes and (has_right_side or not has_side),
            "unknown, with the right side": first["cause"] == "unknown" and has_right_side,
            "unknown, with no side": first["cause"] == "unknown" and not has_side,
            "wrong side": any(side != label.side for side in sides),
            "wrong cause": any(cause not in label.causes for cause in causes),
        }
    return [kind for kind, is_so in holds.items() if is_so]


def _ask(folder: Path, label: Label) -> Answer:
    """The command's JSON, or its `exit_code` if it gave none."""
    arguments = ["doctor", str(folder / CAPTURE), "--json", "--model", label.model]
    if label.earlier:
        arguments += ["--earlier", *label.earlier]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        code = main(arguments)
    return json.loads(output.getvalue()) if code in (0, 1) else {"exit_code": code}


def _describe(answer: Answer) -> str:
    if "exit_code" in answer:
        return f"exit {answer['exit_code']}"
    if answer["healthy"]:
        return "healthy"
    return ", ".join(f"{finding['cause']} ({finding.get('side') or 'no side'})" for finding in answer["findings"])
