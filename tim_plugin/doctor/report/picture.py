"""Lays out the timeline's picture: a panel for each metric over one axis of steps. `timeline.html` draws it."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tim_plugin.data.findings import Incident
from tim_plugin.doctor.checkpoints import Checkpoints
from tim_plugin.doctor.curves import TITLES, Curve, Curves
from tim_plugin.doctor.evidence.timeline import Timeline
from tim_plugin.doctor.rows import Array

# In the picture's own units.
_LEFT = 64
_RIGHT = 990
_TOP = 22
_TITLE = 22
_PLOT = 66
_INSET = 3
_LEAST_BAND = 3
_TICKS = 8
_GAP = 5  # a line is broken where two steps are this many times further apart than usual
_ON_LOG_SCALE = ("mismatch", "grad_norm")
_LEAST_DECADES = 1  # so that a level curve looks level
_MOST_DECADES = 8


@dataclass(frozen=True)
class ChartMark:
    x: float
    label: str = ""
    kind: str = ""
    width: float = 0


@dataclass(frozen=True)
class Panel:
    """`move` is where the metric left its course, and `limit` the height and the value of the mismatch's limit."""

    name: str
    title: str
    top: float
    bottom: float
    path: str
    highest: str
    lowest: str
    move: ChartMark | None
    non_finite: list[float]
    limit: tuple[float, str] | None


@dataclass(frozen=True)
class Picture:
    panels: list[Panel]
    ticks: list[ChartMark]
    incidents: list[ChartMark]
    checkpoints: list[ChartMark]
    restarts: list[ChartMark]
    turn: ChartMark | None
    left: int = _LEFT
    right: int = _RIGHT
    top: int = _TOP


@dataclass(frozen=True)
class _Axis:
    first: int
    last: int

    def places(self, steps: Array) -> Array:
        share = (steps - self.first) / max(self.last - self.first, 1)
        return np.round(_LEFT + (_RIGHT - _LEFT) * share.clip(0, 1), 1)

    def x(self, step: float) -> float:
        return float(self.places(np.array(step)))

    def ticks(self) -> list[ChartMark]:
        rough = max((self.last - self.first) / _TICKS, 1)
        power = 10 ** math.floor(math.log10(rough))
        distance = next(power * digit for digit in (1, 2, 5, 10) if power * digit >= rough)
        first = math.ceil(self.first / distance) * distance
        return [ChartMark(self.x(step), str(step)) for step in range(first, self.last + 1, distance)]


def lay_out(
    curves: Curves, timeline: Timeline, incidents: Sequence[Incident], checkpoints: Checkpoints, limit: float | None
) -> Picture | None:
    """Returns None if no metric has two steps. `limit` is the verdict's own on k3, if it has one."""
    if limit and curves.mismatch:
        scale = replace(curves.mismatch.scale, limit=limit)
        curves = replace(curves, mismatch=replace(curves.mismatch, scale=scale))
    first, last = curves.span
    if first == last:
        return None
    # A sync that stops the run spoils a step that is never logged.
    axis = _Axis(first, max([last, *(min(incident.last_step, last + 1) for incident in incidents)]))
    panels = [_panel(name, curves, timeline, axis, index) for index, name in enumerate(curves.by_name)]
    turn = None
    if timeline.turned_at is not None:
        turn = ChartMark(axis.x(timeline.turned_at), f"turned at step {timeline.turned_at}")
    restarts = [ChartMark(axis.x(step), f"launched again at step {step}") for step in curves.restarts]
    saved = _checkpoint_marks(checkpoints, timeline, axis)
    return Picture(
        panels, axis.ticks(), _distinct(_bands(incidents, axis)), _distinct(saved), _distinct(restarts), turn
    )


def _distinct(marks: Iterable[ChartMark]) -> list[ChartMark]:
    """Returns one for each place and kind, however long the run is."""
    return list({(round(mark.x), round(mark.width), mark.kind): mark for mark in marks}.values())


def _bands(incidents: Sequence[Incident], axis: _Axis) -> Iterator[ChartMark]:
    for incident in incidents:
        finding = incident.finding
        kind = "repaired" if incident.state == "repaired" else finding.severity
        start = axis.x(incident.first_step - 0.5)
        width = max(axis.x(incident.last_step + 0.5) - start, _LEAST_BAND)
        cause = f"{finding.cause}, " if finding.is_named else ""
        yield ChartMark(start, f"{incident.steps}: {cause}{kind}", kind, round(width, 1))


def _checkpoint_marks(checkpoints: Checkpoints, timeline: Timeline, axis: _Axis) -> Iterator[ChartMark]:
    for step in checkpoints.steps:
        if step == timeline.resume_from:
            yield ChartMark(axis.x(step), f"resume from global_step_{step}", "resume")
        elif axis.first <= step <= axis.last:
            yield ChartMark(axis.x(step), f"global_step_{step}")


def _panel(name: str, curves: Curves, timeline: Timeline, axis: _Axis, index: int) -> Panel:
    whole = curves.by_name[name]
    curve = _outline(whole.finite(), axis)
    top = _TOP + index * (_TITLE + _PLOT) + _TITLE
    title = TITLES[name]
    limit = None
    if name == "mismatch" and curves.mismatch:
        title = f"{title}: {curves.mismatch.name}"
        limit = curves.mismatch.scale.limit
    shown = np.append(curve.values, [] if limit is None else [limit])
    is_logarithmic = name in _ON_LOG_SCALE and bool((shown > 0).any())
    lowest, highest = _range(shown, is_logarithmic)

    def heights(values: Array) -> Array:
        ends = np.array([lowest, highest])
        values = values.clip(lowest, highest)
        if is_logarithmic:
            values = np.log(values)
            ends = np.log(ends)
        return np.round(top + _INSET + (_PLOT - 2 * _INSET) * (ends[1] - values) / (ends[1] - ends[0]), 1)

    move = None
    if name in timeline.moves:
        first = "first to move, " if name == timeline.first_mover else ""
        move = ChartMark(axis.x(timeline.moves[name]), f"{first}step {timeline.moves[name]}")
    return Panel(
        name,
        f"{title} (log scale)" if is_logarithmic else title,
        top,
        top + _PLOT,
        _path(axis.places(curve.steps), heights(curve.values)),
        f"{highest:.3g}",
        f"{lowest:.3g}",
        move,
        np.unique(axis.places(whole.steps[~np.isfinite(whole.values)]).round()).tolist(),
        None if limit is None else (float(heights(np.array(limit))), f"limit {limit:.2g}"),
    )


def _outline(curve: Curve, axis: _Axis) -> Curve:
    """Returns the lowest and the highest value of each column, so that a spike shows in a run of any length."""
    edges = np.unique(np.searchsorted(curve.steps, np.linspace(axis.first, axis.last + 1, _RIGHT - _LEFT)))
    kept = set()
    for start, end in itertools.pairwise(edges.tolist()):
        values = curve.values[start:end]
        kept |= {start + int(values.argmin()), start + int(values.argmax())}
    outline = curve[np.array(sorted(kept), int)]
    return Curve(outline.steps, outline.values.astype(float))


def _range(values: Array, is_logarithmic: bool) -> tuple[float, float]:
    if is_logarithmic:
        highest = float(values.max())
        lowest = max(float(values[values > 0].min()), highest / 10**_MOST_DECADES)
        room = max(10**_LEAST_DECADES * lowest / highest, 1) ** 0.5
        return lowest / room, highest * room
    if not len(values):
        return 0, 1
    lowest = min(float(values.min()), 0)
    highest = float(values.max())
    return lowest, highest if highest > lowest else lowest + max(abs(lowest), 1)


def _path(xs: Array, ys: Array) -> str:
    """Each stretch starts with a line of no length, so that a lone step shows as a dot."""
    distances = np.diff(xs)
    widest = max(_GAP * np.median(distances), _GAP) if len(distances) else 0
    starts = [True, *(distances > widest)]
    points = zip(xs.tolist(), ys.tolist(), starts, strict=False)
    return "".join(f"M{x} {y}h0" if is_start else f"L{x} {y}" for x, y, is_start in points)
