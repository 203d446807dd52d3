"""What the two sides' log-probs show with no model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tim_plugin.data.findings import Finding
from tim_plugin.doctor.cause import Pattern
from tim_plugin.doctor.causes import all_causes
from tim_plugin.doctor.evidence.captures import CaptureStats, current_tokens
from tim_plugin.doctor.rows import Row
from tim_plugin.doctor.table import Table
from tim_plugin.doctor.thresholds import alarm_k3
from tim_plugin.doctor.trend import Rise

_MOST_TOKENS = 1 << 18  # enough for any pattern, and quick to search
_BULK = 0.9


class PatternMatch(NamedTuple):
    pattern: Pattern
    finding: Finding


@dataclass
class Patterns:
    """`matches` has the most particular first. `large_gap` describes the gap, if it is beyond rounding."""

    matches: list[PatternMatch] = field(default_factory=list)
    large_gap: str | None = None


def find_defects(stats: CaptureStats) -> list[Finding]:
    findings = []
    for (name, side), found in stats.defects.items():
        defect = all_causes()[name].defect
        assert defect
        evidence = (
            f"{found.tokens} of {stats.sampled} sampled tokens, in {found.rows} rows, have log-probs from the {side} "
            f"that are {defect.what}. The first: {found.row.where}, token {found.position}."
        )
        # An infinite gap has no share, so tokens are counted instead.
        share = found.gap / stats.gap if found.gap else found.tokens / stats.sampled
        findings.append(Finding(name, side, share, evidence, defect.fix[side]))
    return findings


def suspect_steps(stats: CaptureStats, rises: Sequence[Rise]) -> set[int]:
    """A small rise is not to draw attention from the steps that are far off."""
    steps = stats.by_step.means()
    large = {step for step, (_, k3, _) in steps.items() if k3 > alarm_k3(stats.info)}
    return large or {step for rise in rises for step in steps if rise.step <= step <= rise.last_step}


def examined(stats: CaptureStats, steps: set[int], is_wanted: Callable[[Row], bool]) -> Sequence[Row]:
    """Returns the sample in which patterns are sought."""
    rows = list(filter(is_wanted, stats.sample))
    return _limited([row for row in rows if row.step_key in steps] or rows)


def find_patterns(stats: CaptureStats, rises: Sequence[Rise], is_wanted: Callable[[Row], bool]) -> Patterns:
    """Searches the tokens that have a real log-prob on both sides."""
    rows = examined(stats, suspect_steps(stats, rises), is_wanted)
    if not rows:
        return Patterns()
    sound = stats.sound_tokens(rows)
    # A few rows barely move the mean of a large batch, least of all where most tokens are certain.
    with_worst = _limited(list(dict.fromkeys([*filter(is_wanted, stats.worst), *rows])))
    matches = list(_matches(sound if sound.is_large else stats.sound_tokens(with_worst), lambda own: own.in_any_row))
    table = sound.where(sound.lag == 0)
    broken = list(filter(is_wanted, stats.broken))
    is_large = table.is_large or bool(broken)
    if broken and not table.is_large:
        table = current_tokens(_limited(broken))
    if not matches:
        matches += _matches(table, lambda own: not own.in_any_row and (is_large or bool(rises) or own.in_small_gaps))
    return Patterns(matches, _describe(table) if is_large else None)


def match_all(table: Table) -> list[PatternMatch]:
    return list(_matches(table, lambda _: True))


def _matches(table: Table, is_sought: Callable[[Pattern], bool]) -> Iterator[PatternMatch]:
    patterns = (pattern for cause in all_causes().values() for pattern in cause.patterns)
    for pattern in sorted(filter(is_sought, patterns), key=lambda pattern: pattern.rank):
        if len(table) and (finding := pattern.find(table)):
            yield PatternMatch(pattern, finding)


def _describe(table: Table) -> str:
    gaps = table.row_sums(table.gap)
    holding = int(np.searchsorted(np.sort(gaps)[::-1].cumsum(), _BULK * gaps.sum())) + 1
    return (
        f"k3 is {table.k3.mean():.2g} and mean |d| {table.gap.mean():.2g}, more than rounding explains, with "
        f"{_BULK:.0%} of the gap in {holding} of {np.count_nonzero(table.row_sums())} rows examined. "
        f"The worst row is {table.rows[int(gaps.argmax())].where}."
    )


def _limited(rows: Sequence[Row]) -> Sequence[Row]:
    return rows[: int(np.searchsorted(np.cumsum([len(row.mask) for row in rows]), _MOST_TOKENS)) + 1]
