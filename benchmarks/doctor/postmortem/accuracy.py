"""Scores the post-mortem on runs whose harm is known, and on logs of healthy runs."""

import re
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from tabulate import tabulate

from benchmarks.doctor.postmortem.runs import CASES, HARM_STEP
from tim_plugin.doctor.checkpoints import Checkpoints
from tim_plugin.doctor.curves import Curve
from tim_plugin.doctor.evidence.moves import find_fall
from tim_plugin.doctor.evidence.timeline import Timeline, find_timeline
from tim_plugin.doctor.logs import read_log
from tim_plugin.doctor.postmortem import examine_log

_ANSWERS = ("led", "followed", "unrelated", "unknown", "no turn")
_CRASH_EVERY = 10


def _without_kl(log: str) -> str:
    return re.sub(r" - rollout_corr/\S+", "", log)


def _three_decimals(log: str) -> str:
    return re.sub(r"(?<=:)\S*[.e]\S*", lambda number: f"{float(number[0]):.3f}", _without_kl(log))


# The same run, as the versions of veRL would have logged it.
_VIEWS: dict[str, Callable[[str], str]] = {
    "k3": str,
    "only rollout_probs_diff_mean": _without_kl,
    "that, at three decimals": _three_decimals,
}


def score_runs(folder: Path, seeds: Sequence[int], names: Sequence[str]) -> None:
    for view, rewrite in _VIEWS.items():
        rows = []
        for name in names:
            timelines = [_timeline(rewrite((folder / f"{name}.{seed}.log").read_text())) for seed in seeds]
            counts = Counter("no turn" if found.turned_at is None else found.mismatch for found in timelines)
            turns = " ".join(str(found.turned_at or "-") for found in timelines)
            sound = " ".join("-" if found.turned_at is None else str(found.last_sound_step) for found in timelines)
            rows.append([name, CASES[name].cause, *(counts[answer] for answer in _ANSWERS), turns, sound])
        print(f"\nWith {view}. A harm that is not there from the start begins at step {HARM_STEP}.")
        print(tabulate(rows, ["case", "cause", *_ANSWERS, "turned at", "last sound step"], "github"))


def _timeline(log: str) -> Timeline:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.log")
        path.write_text(log)
        return examine_log(read_log(path)).timeline


def score_healthy(paths: Sequence[Path]) -> None:
    """Each log is also cut off at every step, and has its reward alone set to 0 from every tenth step on."""
    rows = []
    for path in paths:
        log = read_log(path)
        reward = log.curves.reward
        false_turns = sum(find_fall(reward[:end]) is not None for end in range(1, len(reward) + 1))
        crashes = reward.steps[2 * _CRASH_EVERY : -_CRASH_EVERY : _CRASH_EVERY].tolist()
        counts: Counter[str] = Counter()
        for step in crashes:
            crashed = Curve(reward.steps, np.where(reward.steps < step, reward.values, 0))
            timeline = find_timeline(replace(log.curves, reward=crashed), [], Checkpoints())
            counts["dated"] += timeline.turned_at is not None and abs(timeline.turned_at - step) <= 2
            counts["reward first"] += timeline.first_mover == "reward"
            counts["led"] += timeline.mismatch == "led"
        metric = log.curves.mismatch.name if log.curves.mismatch else "none"
        rows.append([path.name, metric, len(reward), false_turns, len(crashes), *counts.values()])
    heads = ["log", "mismatch metric", "steps", "false turns", "crashes", "dated within 2", "reward first", "led"]
    print(tabulate(rows, heads, "github"))
