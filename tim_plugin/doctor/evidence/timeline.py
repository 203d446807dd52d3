"""When a run turned for the worse, and what moved first. Order in time is evidence, and no proof."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from tim_plugin.data.findings import Incident
from tim_plugin.doctor.rows import Array

Series = Mapping[int, float]
# A level is the median of up to this many steps, and a baseline has at least and at most so many.
_LEVEL = 5
_LEAST_BASELINE = 3
_BASELINE = 20
# A move is this many times the noise from step to step, and this share of the level that it leaves.
_NOISES = 4
_SHARE = 0.3
_LARGE_FACTOR = 3  # for numbers that spread over orders of magnitude
_MAD_TO_SIGMA = 1.48
_ONSET = 0.25  # of its whole fall: where the reward has turned
_REACH = 50  # steps: a move that long before the turn counts as part of it
_WORDS = {"grad_norm": "gradient norm"}


@dataclass(frozen=True)
class Timeline:
    """`turned_at` is where the reward began a fall from which it did not recover. `moves` has each number's step.

    `resume_from` is the step of the latest checkpoint from before the first move.
    """

    turned_at: int | None = None
    first_mover: str | None = None
    mismatch: Literal["led", "followed", "unrelated", "unknown"] = "unknown"
    resume_from: int | None = None
    moves: dict[str, int] = field(default_factory=dict)

    def __str__(self) -> str:
        moves = ", ".join(f"{_WORDS.get(name, name)} at step {step}" for name, step in self.moves.items())
        order = {
            "led": "The mismatch led",
            "followed": "The mismatch followed, so look at the training itself first, such as its learning rate",
            "unrelated": "The mismatch did not move with it",
            "unknown": "Whether the mismatch led cannot be told",
        }
        resume = "" if self.resume_from is None else f" Resume from global_step_{self.resume_from}."
        return (
            f"The reward turned at step {self.turned_at}. What moved: {moves}. {order[self.mismatch]}. Order in time "
            f"is evidence, and no proof.{resume}"
        )


def find_timeline(series: Mapping[str, Series], incidents: Sequence[Incident], checkpoints: Iterable[int]) -> Timeline:
    turned_at = _turn(series.get("reward", {}))
    if turned_at is None:
        return Timeline()
    since = turned_at - _REACH
    moves = {
        "reward": turned_at,
        "length": _move(series.get("length", {}), since),
        "entropy": _move(series.get("entropy", {}), since),
        "grad_norm": _move(series.get("grad_norm", {}), since, is_scale=True),
        "mismatch": _mismatch_move(series.get("k3", {}), incidents, since),
    }
    moved = {name: step for name, step in moves.items() if step is not None}
    moved = dict(sorted(moved.items(), key=lambda move: move[1]))
    first_mover, first_step = next(iter(moved.items()))
    order = _order(moved, has_mismatch=len(series.get("k3", {})) > _LEAST_BASELINE)
    # Step n samples from the update of step n - 1. A mismatch or a gradient spoils only its own update.
    last_sound = first_step - (1 if first_mover in ("mismatch", "grad_norm") else 2)
    resume_from = max((step for step in checkpoints if step <= last_sound), default=None)
    return Timeline(turned_at, first_mover, order, resume_from, moved)


def _order(moved: Mapping[str, int], has_mismatch: bool) -> Literal["led", "followed", "unrelated", "unknown"]:
    if "mismatch" not in moved:
        return "unrelated" if has_mismatch else "unknown"
    others = min(step for name, step in moved.items() if name != "mismatch")
    if moved["mismatch"] < others:
        return "led"
    # A healthy run's entropy and length move too, so only the reward's turn makes the mismatch a follower.
    return "followed" if moved["mismatch"] > moved["reward"] else "unknown"


def _mismatch_move(k3: Series, incidents: Sequence[Incident], since: int) -> int | None:
    starts = [incident.first_step for incident in incidents if incident.last_step >= since]
    return min(filter(None, [*starts, _move(k3, since, is_scale=True)]), default=None)


def _turn(reward: Series) -> int | None:
    steps = list(reward)
    values = np.array(list(reward.values()))
    if len(values) <= _LEAST_BASELINE:
        return None
    width = min(_LEVEL, max(len(values) // 3, 2))
    levels = np.median(np.lib.stride_tricks.sliding_window_view(values, width), 1)
    peak = int(levels.argmax())
    fall = levels[peak] - levels[-1]
    if fall <= max(_NOISES * _noise(values[: peak + width]), _SHARE * abs(levels[peak])):
        return None
    # Single steps may be back up by chance, so the turn is where the level last held.
    floor = levels[peak] - _ONSET * fall
    last_level = int(np.flatnonzero(levels > floor)[-1])
    last_good = last_level + int(np.flatnonzero(values[last_level : last_level + width] > floor)[-1])
    return steps[min(last_good + 1, len(steps) - 1)]


def _move(series: Series, since: int, is_scale: bool = False) -> int | None:
    """The first step from `since` on that leaves the steps before it, and stays away. A scale counts only upwards."""
    steps = list(series)
    values = np.array(list(series.values()))
    if is_scale:
        values = np.log(values.clip(min=1e-12))
    for index in range(_LEAST_BASELINE, len(values)):
        if steps[index] < since:
            continue
        before = values[max(index - _BASELINE, 0) : index]
        level = np.median(before[-_LEVEL:])
        least = max(_NOISES * _noise(before), math.log(_LARGE_FACTOR) if is_scale else _SHARE * abs(level))
        moves = np.array([values[index], np.median(values[index : index + _LEAST_BASELINE])]) - level
        if (moves > least).all() or (not is_scale and (moves < -least).all()):
            return steps[index]
    return None


def _noise(values: Array) -> float:
    """The standard deviation of one step about a slow trend."""
    changes = np.diff(values)
    return float(_MAD_TO_SIGMA * np.median(np.abs(changes - np.median(changes))) / math.sqrt(2))
