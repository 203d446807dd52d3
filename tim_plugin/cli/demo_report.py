"""What the demo shows: progress lines, a closing table and a plot."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean

from tabulate import tabulate

Metrics = dict[str, float]
REWARD = "critic/score/mean"
_COLUMNS = {
    "reward": (REWARD, ".3f"),
    "k3": ("tim/k3", ".1e"),
    "max |d|": ("tim/abs_diff_max", ".1e"),
    "ess": ("tim/ess", ".3f"),
    "clipped": ("tim/is_clip_ratio", ".1%"),
    "dropped": ("tim/dropped_token_ratio", ".1%"),
}
_TABLE_ROWS = 8
_PLUGIN_LINE = re.compile(r"tim-plugin (?:WARNING:|\S+ is on|closes:).*|  tim \| .*")


def plugin_messages(log_lines: Iterable[str]) -> list[str]:
    return [match[0] for line in log_lines if (match := _PLUGIN_LINE.search(line))]


def progress(metrics: Metrics, steps: int) -> str:
    cells = (f"{title} {metrics[key]:{spec}}" for title, (key, spec) in list(_COLUMNS.items())[:3])
    return f"step {metrics['step']:>{len(str(steps))}}/{steps}  {'  '.join(cells)}"


def summary(history: Sequence[Metrics]) -> str:
    """Returns means over up to eight spans of steps, with the reward as a bar."""
    size = -(-len(history) // _TABLE_ROWS)
    spans = [history[start : start + size] for start in range(0, len(history), size)]
    rows = []
    for span in spans:
        steps = "-".join(dict.fromkeys(str(metrics["step"]) for metrics in (span[0], span[-1])))
        cells = (f"{_mean(span, key):{spec}}" for key, spec in _COLUMNS.values())
        rows.append([steps, *cells, "#" * round(20 * _mean(span, REWARD))])
    right = ["right"] * (1 + len(_COLUMNS))
    lines = [tabulate(rows, ["steps", *_COLUMNS, ""], "plain", disable_numparse=True, colalign=right)]
    lines.append(f"\nReward went from {_mean(spans[0], REWARD):.3f} to {_mean(spans[-1], REWARD):.3f}.")
    lines.append("d = log trainer - log rollout for a sampled token; k3 estimates KL(rollout || trainer).")
    return "\n".join(lines)


def lost_sync_outcome(history: Sequence[Metrics], version: int) -> str:
    """Reads the outcome from the metrics of the step that sampled after it."""
    opening = f"The weight sync after step {version} was to be lost on purpose."
    if not (metrics := _after_sync(history, version)):
        return f"{opening} The run ended before it was sampled from."
    if metrics.get("tim/guard/repairs"):
        return (
            f"The weight sync after step {version} was lost on purpose. The guard found that, sent it again and "
            f"checked it before anything was sampled, so the k3 of step {version + 1} is {metrics['tim/k3']:.1e}. "
            "To see the run without the repair, add ++tim.repair=false"
        )
    return f"{opening} Nothing was repaired, and the k3 of step {version + 1} is {metrics['tim/k3']:.1e}."


def _after_sync(history: Sequence[Metrics], version: int) -> Metrics | None:
    return next((metrics for metrics in history if metrics["step"] == version + 1), None)


def plot(history: Sequence[Metrics], lost_sync: int | None, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(9, 3.2), dpi=130, layout="constrained")
    reward, mismatch = figure.subplots(1, 2)
    steps = [metrics["step"] for metrics in history]
    reward.plot(steps, [metrics[REWARD] for metrics in history], marker=".")
    reward.set(title="Reward", ylim=(0, 1.02))
    for key in ("tim/abs_diff_max", "tim/abs_diff_mean", "tim/k3"):
        mismatch.plot(steps, [metrics[key] for metrics in history], marker=".", label=key)
    mismatch.set(title="Mismatch between rollout and trainer")
    if any(metrics["tim/k3"] > 0 for metrics in history):
        mismatch.set_yscale("log")
    if lost_sync and (after := _after_sync(history, lost_sync)):
        if after.get("tim/guard/repairs"):
            label = "sync lost, and repaired"
        else:
            label = "sync lost"
        for axes in (reward, mismatch):
            axes.axvline(lost_sync + 0.5, color="tab:red", linestyle="--", linewidth=1, label=label)
    mismatch.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for axes in (reward, mismatch):
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    figure.savefig(path)


def _mean(span: Sequence[Metrics], key: str) -> float:
    return fmean(metrics[key] for metrics in span)
