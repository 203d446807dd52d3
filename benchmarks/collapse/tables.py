"""The report's tables, in Markdown."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, median

from tabulate import tabulate

from benchmarks.collapse import analysis
from benchmarks.collapse.analysis import Results, differences, estimate, final, select
from benchmarks.collapse.grid import ARMS, OBJECTIVES, RECENT, TITLES, Setting
from benchmarks.collapse.store import Result

_REWARD = "critic/score/mean"
_CONTRASTS = (
    ("uncorrected", "exact"),
    ("bypass", "exact"),
    ("tis", "uncorrected"),
    ("tis", "exact"),
    ("srs-k3-corr-ratio", "srs-k3-ppo-ratio"),
    ("tis-srs-k3-corr-ratio", "exact"),
    ("tis-srs-k3-corr-ratio", "tis"),
    ("tis-srs-k1-corr-ratio", "tis-srs-k3-corr-ratio"),
    ("tis-srs-k3-corr-ratio", "verl-tis-rejection"),
    ("moe", "tis"),
)
_WATCHED = (
    *(f"tim/{name}" for name in ("k3", "k1", "abs_diff_max", "ppo_k3", "experimental/sign_imbalance")),
    *(f"tim/experimental/contribution_total_{sign}" for sign in ("positive", "negative")),
    "actor/grad_norm",
    _REWARD,
)


def report(results: Results, confirmed: Results, pretrained: Results, setting: Setting) -> str:
    seconds = [sum(result["seconds"] for result in each.values()) for each in (results, confirmed)]
    sections = {
        "Final score, with its 95% interval over seeds": scores(results),
        "Differences in final score, paired by model and seed": contrasts(results),
        "Mismatch and drops": mismatch(results),
        "Matching, centering and gates": recent(results),
        "A pretrained model": on_pretrained(pretrained),
        "Alarms": alarms(results, setting),
        "Through main_ppo": confirmations(results, confirmed),
        "Time": f"{len(results)} runs took {seconds[0] / 60:.0f} minutes in all, "
        f"and {len(confirmed)} through main_ppo {seconds[1] / 60:.0f}.",
    }
    return "\n".join(f"## {title}\n\n{body}\n" for title, body in sections.items())


def scores(results: Results) -> str:
    cells = {cell: select(results, model=cell[0], objective=cell[1]) for cell in analysis.cells(results)}
    starts = [{run.seed: result["judged"][0] for run, result in runs.items()}.values() for runs in cells.values()]
    rows = [["before RL", *(_interval(list(each)) for each in starts)]]
    for arm in (arm for arm in _arms(results) if arm not in RECENT):
        rows.append(
            [f"`{arm}`", *(_interval([*map(final, select(runs, arm=arm).values())]) for runs in cells.values())]
        )
    return _table(["arm", *(f"{TITLES[model]}, {TITLES[objective]}" for model, objective in cells)], rows)


def contrasts(results: Results) -> str:
    objectives = {TITLES[name]: runs for name in OBJECTIVES if (runs := select(results, objective=name))}
    rows = [
        [f"`{arm}` minus `{other}`", *(_interval(differences(runs, arm, other), "+") for runs in objectives.values())]
        for arm, other in _CONTRASTS
        if differences(results, arm, other)
    ]
    return _table(["difference", *objectives], rows)


def mismatch(results: Results) -> str:
    """On the first model and objective."""
    model, objective = analysis.cells(results)[0]
    cell, rows = select(results, model=model, objective=objective), []
    for arm in (arm for arm in _arms(cell) if arm not in RECENT):
        runs = list(select(cell, arm=arm).values())
        spans = (
            ("tim/k3", slice(1)),
            ("tim/k3", slice(-analysis.WINDOW, None)),
            ("tim/dropped_token_ratio", slice(None)),
        )
        first, last, dropped = (
            fmean(step[name] for run in runs for step in run["steps"][span]) for name, span in spans
        )
        threshold = "" if runs[0]["threshold"] is None else f"{fmean(run['threshold'] for run in runs):.2g}"
        rows.append([f"`{arm}`", f"{first:.2g}", f"{last:.2g}", f"{dropped:.0%}", threshold])
    titles = ["k3, step 1", f"k3, last {analysis.WINDOW} steps", "tokens dropped", "threshold"]
    return _table([f"{TITLES[model]}, {TITLES[objective]}", *titles], rows)


def recent(results: Results) -> str:
    """On the first model and objective, the only one that these arms have."""
    model, objective = analysis.cells(results)[0]
    cell, rows = select(results, model=model, objective=objective), []
    for arm in (arm for arm in _arms(cell) if arm in ("exact", "uncorrected", "tis", *RECENT)):
        runs = list(select(cell, arm=arm).values())
        paired = (_interval(differences(cell, arm, other) * (arm != other), "+") for other in ("uncorrected", "tis"))
        reward = _interval([fmean(step[_REWARD] for step in run["steps"][-2 * analysis.WINDOW :]) for run in runs])
        k3, dropped = (
            fmean(step[f"tim/{name}"] for run in runs for step in run["steps"])
            for name in ("k3", "dropped_token_ratio")
        )
        rows.append([f"`{arm}`", _interval([*map(final, runs)]), *paired, reward, f"{k3:.2g}", f"{dropped:.1%}"])
    return _table(
        ["arm", "score", "minus `uncorrected`", "minus `tis`", "engine's reward", "k3", "tokens dropped"], rows
    )


def on_pretrained(results: Results) -> str:
    rows = []
    for run, result in results.items():
        k3 = fmean(step["tim/k3"] for step in result["steps"])
        scores = (f"{score:.2f}" for score in (*result["judged"], result["steps"][-1][_REWARD]))
        rows.append([f"`{run.arm}`", *scores, f"{k3:.2g}"])
    return _table(["arm", "score before RL", "halfway", "at the end", "engine's last reward", "k3"], rows)


def alarms(results: Results, setting: Setting) -> str:
    """Over the uncorrected runs, and those with TIS alone, whose engine is as coarse."""
    onsets = {
        run: analysis.onset(result, results[run._replace(arm="exact")], setting)
        for run, result in results.items()
        if (run.arm == "tis" or run.arm.startswith("uncorrected")) and run._replace(arm="exact") in results
    }
    degraded = {run: step for run, step in onsets.items() if step is not None}
    healthy, rows = onsets.keys() - degraded.keys(), []
    for name in _WATCHED:
        raised = {
            run: step
            for run in onsets
            if (step := analysis.alarm([each[name] for each in results[run]["steps"]], only_falls=name == _REWARD))
        }
        right = [raised[run] for run in degraded if run in raised]
        early = sum(raised[run] < step for run, step in degraded.items() if run in raised)
        middle = f"{median(right):g}" if right else ""
        levels = (_first_level(name, [results[run] for run in group]) for group in (degraded, healthy))
        rows.append([f"`{name}`", str(len(right)), middle, str(early), str(len(healthy & raised.keys())), *levels])
    titles = [
        f"alarms in {len(degraded)} degraded runs",
        "median step",
        "before the damage",
        f"in {len(healthy)} others",
        f"first {analysis.WINDOW} steps, degraded",
        "others",
    ]
    steps = ", ".join(map(str, sorted(degraded.values()))) or "none"
    return f"{_table(['metric', *titles], rows)}\n\nThe steps at which the judge first saw the damage: {steps}."


def confirmations(results: Results, confirmed: Results) -> str:
    rows = []
    for run, result in confirmed.items():
        both = (result, results[run])
        k3 = (f"{fmean(step['tim/k3'] for step in each['steps']):.2g}" for each in both)
        rows.append([f"`{run.name}`", f"{result['judged'][0]:.2f}", *(f"{final(each):.2f}" for each in both), *k3])
    return _table(["run", "before RL", "final, `main_ppo`", "final, grid", "k3, `main_ppo`", "k3, grid"], rows)


def _first_level(name: str, results: Sequence[Result]) -> str:
    """The median over runs of a metric's mean in the first window, which no alarm can see."""
    means = [fmean(step[name] for step in result["steps"][: analysis.WINDOW]) for result in results]
    return f"{median(means):.2g}" if means else ""


def _arms(results: Results) -> list[str]:
    return [arm for arm in ARMS if select(results, arm=arm)]


def _interval(values: Sequence[float], sign: str = "") -> str:
    if not values:
        return ""
    mean, margin, _ = estimate(values)
    return f"{mean:{sign}.2f}" + ("" if math.isnan(margin) else f" ± {margin:.2f}")


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return tabulate(rows, titles, "github", disable_numparse=True)
