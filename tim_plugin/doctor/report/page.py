"""A diagnosis or a post-mortem as one self-contained HTML page, from the templates beside this file."""

import math
from collections.abc import Callable, Iterator

import jinja2
import numpy as np

from tim_plugin.doctor.diagnosis import Diagnosis
from tim_plugin.doctor.evidence.captures import PROBABILITY_EDGES
from tim_plugin.doctor.postmortem import PostMortem
from tim_plugin.doctor.report.picture import lay_out
from tim_plugin.doctor.report.terminal import printable
from tim_plugin.doctor.rows import Row
from tim_plugin.doctor.table import TINY, Means, is_finite
from tim_plugin.doctor.thresholds import REFERENCES
from tim_plugin.hf.types import Tokenizer
from tim_plugin.version import __version__

_ROWS = 6
_TOKENS = 500
_CONTEXT = 40

# What fits a chart, and the least height that shows.
_BARS = 60
_LABELS = 10
_TICKS = 6
_STUB = 0.01


# Powers of ten, so that the axis always spans healthy and broken runs.
_FOOT = (-9, -4)
_TOP = -1

# The |d| at which a token's colour deepens.
_SHADES = (0.05, 0.2, 0.5, 1.5)


def render(diagnosis: Diagnosis, source: str, tokenizer: Tokenizer | None = None) -> str:
    """Without a tokenizer, tokens are shown as ids."""
    stats = diagnosis.stats
    edges = (0, *PROBABILITY_EDGES)
    recorded = {
        step: (level.kl.tokens, level.kl.k3, 0.0) for step, level in diagnosis.levels.items() if level.kl.tokens
    }
    by_step = dict(sorted((recorded | stats.by_step.means()).items()))
    charts = [
        _chart("Over steps", "training step", by_step, lambda step: "?" if step < 0 else str(step)),
        _chart("By position", "position in the sequence, from", stats.by_position.means(), lambda k: str(2**k - 1)),
        _chart(
            "By probability", "the engine's probability, from", stats.by_probability.means(), lambda k: f"{edges[k]:g}"
        ),
        _chart("By turn", "turn", stats.by_turn.means(), lambda turn: str(turn + 1)),
    ]
    shown = dict.fromkeys([*(found.row for found in stats.defects.values()), *stats.worst])
    return _fill(
        "page.html",
        diagnosis,
        source,
        account=str(diagnosis.timeline),
        diagnosis=diagnosis,
        stats=stats,
        metrics=stats.metrics,
        references=REFERENCES,
        charts=[chart for chart in charts if chart],
        shades=_SHADES,
        rows=[(row, list(_tokens(row, tokenizer))) for row in list(shown)[:_ROWS]],
        has_text=tokenizer is not None,
    )


def render_postmortem(postmortem: PostMortem, source: str) -> str:
    return _fill("postmortem.html", postmortem, source, account=postmortem.timeline.sequence)


def _fill(template: str, result: Diagnosis | PostMortem, source: str, account: str, **values: object) -> str:
    """The `account` goes under the picture of a run that turned."""
    limit = result.limit.k3 if isinstance(result, Diagnosis) else None
    loader = jinja2.PackageLoader(__package__, "")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.get_template(template).render(
        result=result,
        source=source,
        version=__version__,
        picture=lay_out(result.curves, result.timeline, result.incidents, result.checkpoints, limit),
        account="" if result.timeline.turned_at is None else account,
        **values,
    )


def _chart(title: str, axis: str, means: Means, label: Callable[[int], str]) -> dict[str, object] | None:
    """Returns bars of k3 on a log scale. Heights and places are shares of the plot."""
    if not means:
        return None
    keys = list(means)
    size = math.ceil(len(keys) / _BARS)
    groups = [keys[start : start + size] for start in range(0, len(keys), size)]
    counts = [sum(means[key][0] for key in group) for group in groups]
    values = [sum(means[key][0] * means[key][1] for key in group) / n for group, n in zip(groups, counts, strict=True)]
    low = int(np.clip(math.floor(math.log10(max(min(values), TINY) / 2)), *_FOOT))
    high = max(_TOP, math.ceil(math.log10(max(*values, TINY))))

    def height(k3: float) -> float:
        return max(_STUB, (math.log10(max(k3, TINY)) - low) / (high - low))

    every = math.ceil(len(groups) / _LABELS)
    bars = [
        {"name": label(group[0]), "labelled": index % every == 0, "k3": k3, "tokens": count, "height": height(k3)}
        for index, (group, count, k3) in enumerate(zip(groups, counts, values, strict=True))
    ]
    powers = range(low, high + 1, math.ceil((high - low) / _TICKS))
    ticks = [(f"1e{power}", (power - low) / (high - low)) for power in powers]
    return {"title": title, "axis": axis, "bars": bars, "ticks": ticks, "healthy": height(min(REFERENCES.values()))}


def _tokens(row: Row, tokenizer: Tokenizer | None) -> Iterator[tuple[str, str, str]]:
    """Yields the text, class and tooltip of each token in a window that holds the worst one."""
    trainer = row.rollout if row.trainer is None else row.trainer
    finite = is_finite(row.rollout) & is_finite(trainer)
    d = np.subtract(trainer, row.rollout, out=np.zeros(len(finite)), where=finite & row.mask)
    worst = int(np.where(row.mask & ~finite, np.inf, np.abs(d)).argmax())
    start = max(row.prompt_length - _CONTEXT, worst - _TOKENS + _CONTEXT, 0)
    end = min(start + _TOKENS, len(d))
    if start:
        yield f"[{start} tokens] ", "context", ""
    for index in range(start, end):
        token = int(row.token_ids[index])
        if tokenizer is not None and token < len(tokenizer):
            text = printable(tokenizer.decode([token]))
        else:
            text = f"{token} "
        if not row.mask[index]:
            yield text, "context", ""
            continue
        shade = f"{'up' if d[index] > 0 else 'down'}{np.searchsorted(_SHADES, abs(d[index]))}"
        tip = f"token {index}, id {token}: engine {row.rollout[index]:.4g}"
        tip += "" if row.trainer is None else f", trainer {trainer[index]:.4g}"
        yield text, shade if finite[index] else "broken", tip
    if end < len(d):
        yield f" [{len(d) - end} tokens]", "context", ""
