"""Settings that the two sides may not share. Each is tested by running the trainer with the other value."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from tim_plugin.data.findings import UNKNOWN, Finding, Side
from tim_plugin.doctor.live.comparisons import Comparisons
from tim_plugin.doctor.live.experiments import Experiments
from tim_plugin.doctor.live.sides import RESTORED, ROUTER_BIAS
from tim_plugin.hf.settings import Settings, in_words, is_applied_by, omissions

_ROWS = 2
_LEFT = 0.5  # the right value leaves less than this of the mean |d|, which is a quarter of k3
# Among many guesses one may half fit by luck. It has to leave less than this, or no more than so many times rounding.
_GUESS_LEFT = 0.1
_GUESS_NOISE = 2.5
_MOST_TRIALS = 24


@dataclass(frozen=True)
class Suspect:
    """With `changes`, the trainer should give the engine's numbers. It `is_seen` if a side's own config says so."""

    side: Side
    key: str
    words: str
    changes: Settings
    is_seen: bool


@dataclass(frozen=True)
class Difference:
    """A setting that one side has otherwise. It is not `is_shown` if the trainer could not be run with the other."""

    key: str
    side: Side
    share: float
    evidence: str
    is_shown: bool = True

    def as_finding(self, cause: str, fix: str) -> Finding:
        if self.is_shown:
            return Finding(cause, self.side, self.share, self.evidence, fix, setting=self.key)
        return Finding(UNKNOWN, "unknown", self.share, self.evidence, fix, setting=self.key, suspects=(cause,))


def differing(declared: Settings, sides: Mapping[str, Settings]) -> dict[str, tuple[object, object, object]]:
    """Returns each setting on which the sides disagree: in the checkpoint, the engine and the trainer.

    A side that does not name one is taken to follow the checkpoint.
    """
    declared = {**declared, ROUTER_BIAS: "float32", RESTORED: "as configured"}
    found = {}
    for key, value in declared.items():
        engine, trainer = (sides.get(side, {}).get(key, value) for side in ("engine", "trainer"))
        if engine != trainer and not (isinstance(engine, float) and np.isclose(engine, trainer or 0, 1e-6, 0)):
            found[key] = value, engine, trainer
    return found


def compare_settings(compared: Comparisons) -> Difference | None:
    if __name__ not in compared.memo:
        compared.memo[__name__] = _find_setting(compared.experiments, bool(compared.prefill_gap), compared.noise)
    return compared.memo[__name__]


def _find_setting(experiments: Experiments, is_far: bool, noise: float) -> Difference | None:
    """Unless the engine `is_far` from the trainer, a setting counts only if it is seen to differ and shown to
    matter.
    """
    untestable = []
    unused = []
    best: tuple[float, float, Suspect] | None = None
    for suspect in list(_suspects(experiments))[:_MOST_TRIALS]:
        if (best and (best[2].is_seen or best[0] <= noise)) or not (is_far or suspect.is_seen):
            break
        lines = experiments.lines if suspect.is_seen else experiments.lines[:_ROWS]
        if suspect.changes:
            scores = experiments.score(lines, changes=suspect.changes)
        else:
            scores = None
        if scores is None or scores.unsupported_reason:
            if suspect.is_seen and is_far:
                untestable.append(suspect)
            continue
        values = experiments.column(scores.log_probs)
        engine, trainer = (experiments.columns[name][: len(values)] for name in ("prefill", "alone"))
        gap = np.abs(engine - trainer).mean()
        left = np.abs(engine - values).mean()
        if suspect.is_seen:
            enough = _LEFT * gap
        else:
            enough = min(_LEFT * gap, max(_GUESS_LEFT * gap, _GUESS_NOISE * noise))
        if left < enough and (best is None or left < best[0]):
            best = left, gap, suspect
        if not suspect.is_seen and np.array_equal(values, trainer) and _should_matter(suspect.key, experiments):
            unused.append(suspect)
    if best:
        left, gap, suspect = best
        evidence = (
            f"In the {suspect.side}, {suspect.words}. With the same value on both sides, mean |d| falls from {gap:.2g} "
            f"to {left:.2g}."
        )
        return Difference(suspect.key, suspect.side, 1 - left / gap, evidence)
    if untestable:
        suspect = untestable[0]
        evidence = f"In the {suspect.side}, {suspect.words}. The trainer could not be run with the other value."
        return Difference(suspect.key, suspect.side, 1, evidence, is_shown=False)
    if unused:
        key = unused[0].key
        evidence = f"The trainer leaves out {key}={experiments.case.declared[key]}: another value changes nothing."
        return Difference(key, "trainer", 1, evidence)
    return None


def _suspects(experiments: Experiments) -> Iterator[Suspect]:
    """Yields first what the sides say of themselves, and then each setting as an engine would have it that ignores
    it.
    """
    declared = experiments.case.declared
    different = differing(declared, experiments.settings)
    for key, (value, engine, trainer) in different.items():
        side: Side
        if value not in (engine, trainer):
            side = "unknown"
        elif trainer == value:
            side = "engine"
        else:
            side = "trainer"
        used = engine if side == "engine" else trainer
        if key == ROUTER_BIAS:  # what has been rounded cannot be restored
            yield Suspect(
                side, key, "the router bias is rounded to bfloat16", {key: True} if side == "engine" else {}, True
            )
        elif key == RESTORED:
            yield Suspect(side, key, str(trainer), {key: True}, True)
        else:
            yield Suspect(side, key, in_words(key, used, value), _table_of(key, experiments), True)
    omitted = [omission for omission in omissions(declared) if omission[0] not in different]
    for key, value in sorted(omitted, key=lambda omission: not _fits_location(omission[0], experiments)):
        yield Suspect("engine", key, in_words(key, value, declared[key]), {key: value}, False)


def _table_of(key: str, experiments: Experiments) -> Settings:
    """Returns the engine's value. The entries of a nested table, such as RoPE's, make sense only together."""
    engine = experiments.case.declared | experiments.settings.get("engine", {})
    table, dot, _ = key.rpartition(".")
    return {name: value for name, value in engine.items() if name == key or (dot and name.startswith(table + dot))}


def _fits_location(key: str, experiments: Experiments) -> bool:
    location = experiments.location
    return location is not None and is_applied_by(key, location.module or "")


def _should_matter(key: str, experiments: Experiments) -> bool:
    """Returns a number that the module which differs has to use on these tokens.

    Many other settings are rightly idle.
    """
    value = experiments.case.declared[key]
    if isinstance(value, bool) or not _fits_location(key, experiments):
        return False
    if key == "sliding_window":
        return value < max(len(line.ids) for line in experiments.lines[:_ROWS]) - 1
    return bool(re.search("softcap|multiplier|scal(e|ar|ing_factor)$|partial_rotary", key))
