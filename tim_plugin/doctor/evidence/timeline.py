"""When a run turned for the worse, and what moved first. Order in time is evidence, and no proof."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from tim_plugin.data.findings import Incident
from tim_plugin.doctor.checkpoints import Checkpoints
from tim_plugin.doctor.curves import TITLES, Curves, Mismatch
from tim_plugin.doctor.evidence import moves
from tim_plugin.doctor.evidence.moves import LASTING, REACH, Fall, Move

Order = Literal["led", "followed", "unrelated", "unknown"]
# Each reason, the order that it gives, and its words.
_REASONS: dict[str, tuple[Order, str]] = {
    "no_turn": ("unknown", ""),
    "rose_first": ("led", "it rose before the turn, and nothing moved earlier"),
    "large_from_start": ("led", "it was too large for rounding from the first step, and the reward never held"),
    "rose_later": ("followed", "it rose only after the run had turned"),
    "no_rise": ("unrelated", "it had no lasting rise above an ordinary size"),
    "not_logged": ("unknown", "no mismatch metric was logged"),
    "few_digits": ("unknown", "it was logged with too few digits to show a rise"),
    "not_covered": ("unknown", "it was not logged on both sides of the turn"),
    "same_time": ("unknown", "it rose too close to the turn to say which came first"),
    "others_first": ("unknown", "it rose before the turn, but so did another metric, which may have driven it"),
    "large_throughout": ("unknown", "it was above its limit all along, and did not rise before the turn"),
    "includes_updates": ("unknown", "it came first, but here the metric also holds the policy's own updates"),
}
_OPENINGS = {
    "led": "The mismatch led",
    "followed": "The mismatch followed",
    "unrelated": "The mismatch did not move with the turn",
    "unknown": "It is unclear whether the mismatch came first",
}
# Step n samples from the update of step n - 1. These spoil only their own step's update, and the others show that
# the update before was already bad.
_SHOWN_IN_OWN_STEP = ("mismatch", "grad_norm")


@dataclass(frozen=True)
class Timeline:
    """The order of events.

    Attributes:
        turned_at: where the reward began a fall from which it did not recover, or the gradient stopped being finite.
        resume_from: the step of the latest checkpoint that is no later than `last_sound_step`.
        moves: the step at which each metric left its course, earliest first.
        reason: why `mismatch` is what it is.
        turned_by: `reward` or `grad_norm`.
        last_sound_step: the last whose weights are from before any move.
    """

    turned_at: int | None = None
    first_mover: str | None = None
    mismatch: Order = "unknown"
    resume_from: int | None = None
    moves: dict[str, int] = field(default_factory=dict)
    reason: str = "no_turn"
    turned_by: str | None = None
    last_sound_step: int | None = None

    @property
    def turn(self) -> str:
        if self.turned_by == "grad_norm":
            return f"The run turned at step {self.turned_at}, from which its gradient is not finite."
        return f"The reward turned at step {self.turned_at}."

    @property
    def order(self) -> str:
        if self.mismatch == "unknown":
            caveat = ""
        else:
            caveat = " The order in time is evidence, not proof."
        return f"{_OPENINGS[self.mismatch]}: {_REASONS[self.reason][1]}.{caveat}"

    @property
    def sequence(self) -> str:
        moved = ", ".join(f"{TITLES[name]} at step {step}" for name, step in self.moves.items())
        return f"What moved: {moved}."

    def __str__(self) -> str:
        return f"{self.turn} {self.order} {self.sequence}"


def find_timeline(curves: Curves, incidents: Sequence[Incident], checkpoints: Checkpoints) -> Timeline:
    # A repaired incident spoilt no batch, and a suspicion is only a rise in k3, which the curve shows.
    faults = [found for found in incidents if found.finding.severity == "fault" and found.state != "repaired"]
    fall = moves.find_fall(curves.reward)
    turn = fall.move if fall else moves.find_breakdown(curves.grad_norm)
    if turn is None:
        if not any(fault.state == "open" for fault in faults):
            return Timeline()
        last_sound = min(fault.first_step for fault in faults) - 1
        return Timeline(resume_from=checkpoints.latest_sound(last_sound), last_sound_step=last_sound)

    turned_by = "reward" if fall else "grad_norm"
    fault = _first_fault(faults, turn)
    if curves.mismatch:
        rise = moves.find_mismatch_rise(curves.mismatch, turn)
    else:
        rise = None
    start = _large_start(curves.mismatch, fall)
    since = turn.step - REACH
    if fall:  # while the reward climbs, the other curves move because the policy learns
        since = max(since, fall.learned)
    gradient_rise = moves.find_gradient_rise(curves.grad_norm, turn, since)
    candidates = {
        "reward": fall.move if fall else None,
        "length": moves.find_shift(curves.length, turn, since),
        "entropy": moves.find_shift(curves.entropy, turn, since),
        "grad_norm": moves.earliest(gradient_rise, moves.find_breakdown(curves.grad_norm)),
        "mismatch": moves.earliest(fault, rise, start),
    }
    moved = {name: move for name, move in candidates.items() if move}
    reason = _reason(curves.mismatch, moved, turn, fault, start)
    order = _REASONS[reason][0]
    # Within one step, the mismatch is measured before the update.
    names = sorted(moved, key=lambda name: (moved[name].step, not (name == "mismatch" and order == "led")))
    last_sound = min(move.last_normal - (name not in _SHOWN_IN_OWN_STEP) for name, move in moved.items())
    last_sound = max(last_sound, 0)
    steps = {name: moved[name].step for name in names}
    return Timeline(
        turn.step, names[0], order, checkpoints.latest_sound(last_sound), steps, reason, turned_by, last_sound
    )


def _first_fault(faults: Sequence[Incident], turn: Move) -> Move | None:
    first = min((fault.first_step for fault in faults if fault.last_step >= turn.step - REACH), default=None)
    return None if first is None else Move(first - 1, first, first)


def _large_start(mismatch: Mismatch | None, fall: Fall | None) -> Move | None:
    """A gap that never moves can still come first: if the run has no stretch in which it trained well with it."""
    if mismatch is None or fall is None:
        return None
    before = mismatch.curve[: mismatch.curve.count_before(fall.move.step)].finite()
    if not before or before.values[0] <= mismatch.scale.limit or np.median(before.values) <= mismatch.scale.alarm:
        return None
    first = int(before.steps[0])
    has_held = fall.move.step - first > fall.mostly_done - fall.move.step
    return None if has_held else Move(first - 1, first, first)


def _reason(
    mismatch: Mismatch | None, moved: Mapping[str, Move], turn: Move, fault: Move | None, start: Move | None
) -> str:
    rise = moved.get("mismatch")
    is_recorded = fault is not None and fault.precedes(turn)
    if rise and rise.precedes(turn):
        if any(move.step < rise.step for move in moved.values()):
            return "others_first"
        if mismatch and not is_recorded:
            if mismatch.includes_updates:
                return "includes_updates"
            if _is_driven_by_entropy(mismatch, moved, turn):
                return "others_first"
        return "large_from_start" if start else "rose_first"
    if mismatch is None:
        return "not_logged"
    count = mismatch.curve.count_before(turn.step)
    if count < LASTING or count == len(mismatch.curve):
        return "not_covered"
    if rise and not turn.precedes(rise):
        return "same_time"
    if np.median(mismatch.curve.values[:count][-REACH:]) > mismatch.scale.limit:
        return "large_throughout"
    if rise:
        return "rose_later"
    return _without_rise(mismatch, turn, count)


def _without_rise(mismatch: Mismatch, turn: Move, count: int) -> str:
    if mismatch.curve.steps[count - 1] < turn.step - REACH:
        return "not_covered"
    return "no_rise" if mismatch.is_resolved else "few_digits"


def _is_driven_by_entropy(mismatch: Mismatch, moved: Mapping[str, Move], turn: Move) -> bool:
    """Rounding gives a larger gap as a policy becomes less certain, though not one beyond the limit."""
    if "entropy" not in moved or moved["entropy"].clear > moved["mismatch"].clear:
        return False
    curve = mismatch.curve
    risen = curve.values[curve.count_before(moved["mismatch"].step) : curve.count_before(turn.step)]
    return bool(risen.max(initial=0) <= mismatch.scale.limit)
