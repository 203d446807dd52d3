"""The engine reuses a prompt's keys and values from before a weight update."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor.cause import Cause, Pattern
from tim_plugin.doctor.rescore.changes import Change, Description, Pass
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.scorer import Scorer
from tim_plugin.doctor.rows import Array
from tim_plugin.doctor.table import Table

NAME = "stale_prefix_cache"
_FIX = (
    "Flush the engine's prefix cache at every weight sync, or turn it off: "
    "actor_rollout_ref.rollout.enable_prefix_caching=false for vLLM, and "
    "+actor_rollout_ref.rollout.engine_kwargs.sglang.disable_radix_cache=true for SGLang."
)

# A row hit the cache if its gap is above a fifth of this quantile.
_PEAK = 0.9
_HIT = 5

_NEAR_AND_FAR = (0.15, 0.5)  # quantiles of the distance from the prompt

# Rows that are far cleaner are a second sign, so less fading will do.
_FADE = 2.2
_FADE_IF_SPARED = 1.4
_SPARED = 4

_BLOCK = 16  # tokens, vLLM's default


def pattern(table: Table) -> Finding | None:
    """The prompt's hold on a token fades as the answer grows, and rows that missed the cache are clean."""
    means = table.row_means(table.gap)
    present = table.row_sums() > 0
    hit = means > np.quantile(means[present], _PEAK) / _HIT
    tokens = table.spread(hit)
    distance = table.position - table.spread([row.prompt_length for row in table.rows])
    near, far = np.quantile(distance[tokens], _NEAR_AND_FAR) if tokens.any() else (0, 0)
    early = table.level(tokens & (distance <= near))
    late = table.level(tokens & (distance >= far))
    spared = table.level(tokens) > _SPARED * table.level(~tokens)
    if not early > (_FADE_IF_SPARED if spared else _FADE) * late:
        return None
    evidence = (
        f"In {hit.sum()} of {present.sum()} rows the gap is largest right after the prompt (median |d| {early:.2g}) "
        f"and then fades ({late:.2g}), so the two sides see different prompts. A stale cache is the most common "
        "cause. Leaks between packed rows, wrong positions and a differently encoded prompt have the same symptom."
    )
    return Finding(NAME, "engine", table.share(tokens), evidence, _FIX)


@dataclass(frozen=True)
class CachedPrefix(Change):
    """`lengths` has the number of cached tokens in each row."""

    name: str
    lengths: tuple[int, ...]
    per_row = True

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        cached: dict[int, tuple[Tensor, Tensor]] = {}
        old = replace(run, model=scorer.reference.earlier[self.name], contexts=[])
        old.edit_cache = lambda layer, keys, values: cached.setdefault(layer, (keys, values))
        scorer.forward(old)
        lengths = torch.tensor([self.lengths[row] for row in run.rows])

        def mix(layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            hit = (torch.arange(keys.shape[2]) < lengths[:, None])[:, None, :, None].to(keys.device)
            return cached[layer][0].where(hit, keys), cached[layer][1].where(hit, values)

        run.edit_cache = mix

    def describe(self, scorer: Scorer, side: Side) -> Description:
        return Description(f"the prompt's keys and values come from {self.name}", _FIX, self.name)


def trials(fit: Fit) -> Iterator[Change]:
    scorer = fit.scorer
    prompts = [row.token_ids[: row.prompt_length] for row in scorer.rows]
    lengths = np.array([len(prompt) for prompt in prompts])

    def common(left: Array, right: Array) -> int:
        size = min(len(left), len(right))
        return int(np.append(left[:size] == right[:size], False).argmin())

    shared = [min((n for other in prompts if (n := common(one, other)) > 1), default=0) for one in prompts]
    # An engine recomputes the prompt's last token, and may cache whole blocks only, or only a system prompt.
    cuts = (lengths - 1, lengths, (lengths - 1) // _BLOCK * _BLOCK, np.minimum(shared, lengths - 1), lengths // 2)
    if scorer.reference.earlier:
        likeliest = [CachedPrefix(name, tuple(cuts[0].tolist())) for name in scorer.reference.earlier]
        yield from likeliest
        name = min(likeliest, key=fit.preview).name
        yield from dict.fromkeys(CachedPrefix(name, tuple(cut.tolist())) for cut in cuts[1:] if cut.any())


CAUSE = Cause(NAME, patterns=(Pattern(pattern, rank=120, is_conclusive=False),), trials=trials, order=2)
