"""What a run's log shows. It has no log-probs, so this gives the order of events, and names no cause."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

import numpy as np

from tim_plugin.data.findings import Incident
from tim_plugin.doctor import next_steps
from tim_plugin.doctor.checkpoints import Checkpoints
from tim_plugin.doctor.curves import ENOUGH_STEPS, TITLES, Curves, Mismatch
from tim_plugin.doctor.evidence.moves import LASTING, find_fall, rolling_median
from tim_plugin.doctor.evidence.timeline import Timeline, find_timeline
from tim_plugin.doctor.logs import RunLog
from tim_plugin.doctor.next_steps import NextStep

_ENDS = 10  # the first and the last level are medians of up to this many steps
_ENOUGH_DIGITS = 10  # units of the last digit, which is two significant ones
_RESTARTS_SHOWN = 5
_GAP = 5  # times the usual distance between two logged steps


@dataclass(frozen=True)
class MismatchSize:
    """`start` and `end` are its first and last level. It first passed its `limit` at the step `above_from`."""

    metric: str
    start: float
    end: float
    limit: float
    above_from: int | None
    has_risen: bool

    @classmethod
    def of(cls, mismatch: Mismatch) -> "MismatchSize | None":
        curve = mismatch.curve.finite()
        if not curve:
            return None
        scale = mismatch.scale
        width = int(np.clip(len(curve) // 5, 1, _ENDS))
        start = float(f"{np.median(curve.values[:width]):.3g}")
        end = float(f"{np.median(curve.values[-width:]):.3g}")
        lasting = rolling_median(curve.values, min(LASTING, len(curve))) > scale.limit
        is_above = curve.values > scale.alarm
        is_above[: len(lasting)] |= lasting & (curve.values[: len(lasting)] > scale.limit)
        above_from = int(curve.steps[is_above.argmax()]) if is_above.any() else None
        has_risen = end > max(scale.factor * max(start, mismatch.resolution), scale.ordinary)
        return cls(mismatch.name, start, end, scale.limit, above_from, has_risen)

    @property
    def is_large(self) -> bool:
        return self.above_from is not None or self.has_risen

    def __str__(self) -> str:
        levels = f"{self.metric} is {self.start:.2g} at the start and {self.end:.2g} at the end"
        if self.above_from is None:
            return f"{levels}, within its limit of {self.limit:g}."
        return f"{levels}. It is first above its limit of {self.limit:g} at step {self.above_from}."


@dataclass
class PostMortem:
    """`notes` say what was read, and `untested` what the log could not show."""

    log: RunLog
    checkpoints: Checkpoints
    timeline: Timeline
    size: MismatchSize | None

    @property
    def curves(self) -> Curves:
        return self.log.curves

    @property
    def incidents(self) -> list[Incident]:
        return self.log.incidents

    @property
    def has_trouble(self) -> bool:
        return self.timeline.turned_at is not None or self._is_suspect

    @property
    def healthy(self) -> bool | None:
        """Returns None where nothing is wrong in a log that lacks the reward or the mismatch."""
        if self.has_trouble:
            return False
        return True if self._has_reward and self._has_mismatch else None

    @property
    def verdict(self) -> str:
        if self.timeline.turned_at is not None:
            return f"{self.timeline.turn} {self.timeline.order}"
        reward = "The reward has no lasting fall."
        if not self._has_reward:
            reward = "The log has too few steps with a reward to show a turn."
        return f"{reward} {self._mismatch_verdict}"

    @property
    def next_steps(self) -> list[NextStep]:
        steps = list(next_steps.resume(self.timeline, self.checkpoints))
        if self._unrepaired:
            steps.append(NextStep(self._unrepaired[0].finding.fix))
        is_suspect = self._is_suspect or self.timeline.mismatch == "led"
        steps += next_steps.turn_on(self.timeline, is_suspect, self.log.has_plugin)
        if not self._has_mismatch or self._is_coarse or self.timeline.reason in ("not_covered", "includes_updates"):
            steps.append(next_steps.probe(self.timeline, self.checkpoints))
        return steps

    @property
    def notes(self) -> list[str]:
        sizes = [str(self.size)] if self.size else []
        return [*sizes, *self._reading_notes(), *self.log.notes]

    @property
    def untested(self) -> list[str]:
        mismatch = self.curves.mismatch
        missing = [title for name, title in TITLES.items() if name not in self.curves.by_name]
        untested = [f"the {title}: the log has no metric for it" for title in missing]
        if mismatch and self._is_coarse:
            untested.append(f"a small rise of the mismatch: {mismatch.name} has too few digits, at three decimals")
        if mismatch and mismatch.includes_updates:
            untested.append(f"the engine's own gap: {mismatch.name} also holds lag or the step's own updates")
        return [*untested, "the cause of any mismatch: a log has no log-probs"]

    def as_json(self) -> dict[str, object]:
        first_step, last_step = self.curves.span
        return {
            "healthy": self.healthy,
            "verdict": self.verdict,
            "findings": [],
            "incidents": [incident.as_json() for incident in self.incidents],
            "timeline": asdict(self.timeline),
            "next_steps": [asdict(step) for step in self.next_steps],
            "log": {
                "format": self.log.format,
                "files": [str(path) for path in self.log.paths],
                "first_step": first_step,
                "last_step": last_step,
                "steps": {name: len(curve) for name, curve in self.curves.by_name.items()},
                "restarts": self.curves.restarts,
                "checkpoints": list(self.checkpoints.steps),
                "mismatch": asdict(self.size) if self.size else None,
            },
            "notes": self.notes,
            "untested": self.untested,
        }

    @property
    def _unrepaired(self) -> list[Incident]:
        return [incident for incident in self.incidents if incident.state != "repaired"]

    @property
    def _is_suspect(self) -> bool:
        return bool(self._unrepaired) or (self.size is not None and self.size.is_large)

    @property
    def _has_reward(self) -> bool:
        return len(self.curves.reward.finite()) > LASTING

    @property
    def _has_mismatch(self) -> bool:
        """Returns whether it is logged at most of the run's steps, and with the digits to show a rise."""
        mismatch = self.curves.mismatch
        if mismatch is None or not mismatch.is_resolved or self.size is None:
            return False
        first_step, last_step = self.curves.span
        steps = mismatch.curve.finite().steps
        return bool(steps[-1] - steps[0] >= ENOUGH_STEPS * (last_step - first_step))

    @property
    def _is_coarse(self) -> bool:
        return self.curves.mismatch is not None and self.curves.mismatch.digits < _ENOUGH_DIGITS

    @property
    def _mismatch_verdict(self) -> str:
        mismatch = self.curves.mismatch
        if self._unrepaired:
            return f"The guard had an incident at {self._unrepaired[0].steps}."
        if self.size and self.size.above_from is not None:
            return f"The mismatch passed its limit at step {self.size.above_from}."
        if self.size and self.size.has_risen:
            return f"The mismatch rose from {self.size.start:.2g} to {self.size.end:.2g}."
        if self._has_mismatch:
            return "The mismatch stayed within its limit."
        if mismatch is None:
            return "The mismatch was not checked: the log has no mismatch metric."
        if not mismatch.is_resolved:
            return f"The mismatch was not checked: {mismatch.name} has too few digits."
        return f"The mismatch was not checked throughout: {mismatch.name} covers only part of the run."

    def _reading_notes(self) -> Iterator[str]:
        first_step, last_step = self.curves.span
        paths = self.log.paths
        source = paths[0] if len(paths) == 1 else f"{len(paths)} files"
        yield f"Steps {first_step} to {last_step} were read from {source} ({self.log.format})."
        if restarts := self.curves.restarts:
            shown = ", ".join(map(str, restarts[:_RESTARTS_SHOWN]))
            if len(restarts) > _RESTARTS_SHOWN:
                shown += " and later"
            yield f"The log goes back to step {shown}. From there on, the later launch replaces the earlier one."
        for restart, reward in self.log.replaced:
            fall = find_fall(reward)
            if fall and fall.move.step >= restart:
                yield (
                    f"In the launch that was replaced from step {restart} on, the reward turned at step "
                    f"{fall.move.step}. To examine that launch, pass its part of the log alone."
                )
        steps = max(self.curves.by_name.values(), key=len).steps
        distances = np.diff(steps)
        if len(distances) and distances.max() > _GAP * np.median(distances):
            widest = int(distances.argmax())
            yield f"The log has gaps. The widest is between steps {steps[widest]} and {steps[widest + 1]}."


def examine_log(log: RunLog, checkpoints: Checkpoints | None = None) -> PostMortem:
    """`checkpoints` replace those that were found from the log."""
    checkpoints = checkpoints or log.checkpoints
    timeline = find_timeline(log.curves, log.incidents, checkpoints)
    size = MismatchSize.of(log.curves.mismatch) if log.curves.mismatch else None
    return PostMortem(log, checkpoints, timeline, size)
