"""Picks the curves that the timeline needs, and the guard's incidents, from a log's metrics."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tim_plugin.data.findings import UNKNOWN, Finding, Incident, Severity
from tim_plugin.doctor.curves import ENOUGH_STEPS, Curve, Curves, Mismatch
from tim_plugin.doctor.logs import names

_SEVERITIES: dict[int, Severity] = {1: "suspicion", 2: "fault"}
_ROUNDED_TO = 0.001  # by the console logger, before veRL 0.5
_ROUNDING_SAMPLE = 1000
_MOST_INCIDENTS = 10_000
_SEE_RECORD = "Run tim doctor on trainer.default_local_dir, whose record has the cause."


def pick_curves(metrics: Mapping[str, Curve], restarts: Sequence[int], is_bypass: bool) -> Curves:
    return Curves(
        merged(metrics, names.REWARD),
        merged(metrics, names.ENTROPY),
        merged(metrics, names.LENGTH),
        merged(metrics, names.GRAD_NORM),
        _pick_mismatch(metrics, is_bypass),
        tuple(restarts),
    )


def merged(metrics: Mapping[str, Curve], aliases: Sequence[str]) -> Curve:
    """A later name fills the steps that the earlier ones lack, as when a run was resumed on another version."""
    curves = [metrics[name] for name in aliases if metrics.get(name)]
    if not curves:
        return Curve()
    if all(np.array_equal(curve.steps, curves[0].steps) for curve in curves[1:]):
        return curves[0]
    steps, first = np.unique(np.concatenate([curve.steps for curve in curves]), return_index=True)
    return Curve(steps, np.concatenate([curve.values for curve in curves])[first])


def _pick_mismatch(metrics: Mapping[str, Curve], is_bypass: bool) -> Mismatch | None:
    is_rounded = all(_is_rounded(curve) for name, curve in metrics.items() if name in names.CURVES)
    resolution = _ROUNDED_TO if is_rounded else 0.0
    lags = any(np.median(metrics[name].values) > 0 for name in names.LAG if metrics.get(name))
    candidates = []
    for aliases, scale in names.MISMATCH:
        if curve := merged(metrics, aliases):
            name = max(aliases, key=lambda name: len(metrics.get(name, ())))
            # The plugin measures before the first update, even under bypass.
            is_during_update = name == names.BYPASS_K3 or (is_bypass and not name.startswith("tim/"))
            includes_updates = is_during_update or (lags and name != names.ON_POLICY_K3)
            candidates.append(Mismatch(name, curve, scale, resolution, includes_updates))
    most = max((len(candidate.curve) for candidate in candidates), default=0)
    complete = [candidate for candidate in candidates if len(candidate.curve) >= ENOUGH_STEPS * most]
    resolved = [candidate for candidate in complete if candidate.is_resolved]
    return next(iter(resolved or complete), None)


def _is_rounded(curve: Curve) -> bool:
    values = curve[:_ROUNDING_SAMPLE].finite().values.astype(float)
    return bool(np.allclose(values, np.round(values / _ROUNDED_TO) * _ROUNDED_TO, rtol=2e-7, atol=0))


def find_incidents(metrics: Mapping[str, Curve]) -> list[Incident]:
    """The metrics say when the guard had an incident, and not its cause."""
    incidents = list(_from_status(metrics.get(names.GUARD_STATUS, Curve())))
    repairs = metrics.get(names.GUARD_REPAIRS, Curve()).finite()
    repaired = Finding(UNKNOWN, "unknown", 0, f"{names.GUARD_REPAIRS} is above 0.", _SEE_RECORD)
    for step in repairs.steps[repairs.values > 0][:_MOST_INCIDENTS].tolist():
        incidents.append(Incident(repaired, step, step, "repaired"))
    return sorted(incidents, key=lambda incident: incident.first_step)


def _from_status(status: Curve) -> Iterator[Incident]:
    for value, severity in _SEVERITIES.items():
        finding = Finding(UNKNOWN, "unknown", 1, f"{names.GUARD_STATUS} is {value}.", _SEE_RECORD, severity=severity)
        edges = np.flatnonzero(np.diff(status.values == value, prepend=False, append=False))
        for start, end in edges.reshape(-1, 2)[-_MOST_INCIDENTS:].tolist():
            incident = Incident(finding, int(status.steps[start]), int(status.steps[end - 1]))
            incident.state = "open" if end == len(status) else "passed"
            yield incident
