"""Two runs side by side: their settings, their gaps and their verdicts."""

from collections.abc import Sequence

from tim_plugin.doctor.diagnosis import Diagnosis
from tim_plugin.doctor.kl_stats import KLStats

_METRICS = {"k3": "tim/k3", "k1": "tim/k1", "mean |d|": "tim/abs_diff_mean", "max |d|": "tim/abs_diff_max"}


def settings(diagnosis: Diagnosis) -> dict[str, str]:
    """A setting that changes within the run has each of its values."""
    rows = diagnosis.stats.sample
    infos = [row.info for row in rows] or [diagnosis.info]
    columns = {name: [getattr(info, name) for info in infos] for name in vars(infos[0])}
    columns["routing replay"] = [row.is_replayed for row in rows]
    columns["sync verified"] = [row.is_verified for row in rows]
    found = {name: " or ".join(sorted(set(map(str, values)))) for name, values in columns.items()}
    for key, (_, engine, trainer) in diagnosis.live.settings.items() if diagnosis.live else ():
        found[key] = f"engine {engine}, trainer {trainer}"
    return found


def gap(diagnosis: Diagnosis) -> dict[str, str]:
    stats = diagnosis.stats
    live = diagnosis.live
    steps = sorted(step for step in stats.steps if step >= 0)
    found = {"steps": f"{steps[0]} to {steps[-1]}"} if steps else {}
    found["sampled tokens"] = str(stats.sampled)
    found |= {name: f"{stats.metrics[key]:.2e}" for name, key in _METRICS.items() if key in stats.metrics}
    found |= {f"k3 from {part.source}": f"{part.k3:.1e}" for part in (live.parts if live else ())}
    causes = [f"{finding.cause} ({finding.side})" for finding in diagnosis.findings]
    return found | {"findings": ", ".join(causes) or "none"}


def differing(runs: Sequence[Diagnosis]) -> list[str]:
    first, second = map(settings, runs)
    return [name for name in first | second if first.get(name) != second.get(name)]


def verdict(runs: Sequence[Diagnosis]) -> str:
    """Compares the tokens from current weights, without each step's worst."""
    levels = [KLStats.pooled(level.kl for level in run.levels.values()) for run in runs]
    sentence = "Neither gap is clearly larger than the other."
    for (name, level), other in zip(zip("AB", levels, strict=True), reversed(levels), strict=True):
        if level.tokens and level.exceeds(other):
            if other.k3:
                times = f"{level.k3 / other.k3:.1f} times the other's"
            else:
                times = "above the other's 0"
            sentence = f"The k3 of {name} is {times}."
    if not all(level.tokens for level in levels):
        sentence = "One run has no tokens from the trainer's own weights, so the gaps are not compared."
    names = differing(runs)
    return f"{sentence} " + (f"They differ in: {', '.join(names)}." if names else "No recorded setting differs.")
