"""The `tim/` metrics. Each is tallied as sums and counts, and divided only in `report`."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from tim_plugin.data.accumulator import Sums
from tim_plugin.data.batch import LOG_RATIO_LIMIT, Batch, above, as_float, below, clamp, k3

# metric: (numerator, denominator). A metric is reported when its numerator was tallied.
_RATIOS = {
    "k1": ("k1", "tokens"),
    "k2": ("k2", "tokens"),
    "k3": ("k3", "tokens"),
    "abs_diff_mean": ("abs_diff", "tokens"),
    "differing_token_ratio": ("differing", "tokens"),
    "non_finite_ratio": ("non_finite", "sampled"),
    "is_nan_ratio": ("extreme", "sampled"),
    "dropped_token_ratio": ("dropped_tokens", "offered_tokens"),
    "rejected_sequence_ratio": ("dropped_sequences", "offered_sequences"),
    "ppo_k1": ("ppo_k1", "ppo_tokens"),
    "ppo_k3": ("ppo_k3", "ppo_tokens"),
    "rerouted_ratio": ("rerouted_sites", "replayed_sites"),
    "partial_ratio": ("partial", "versioned"),
    "passthrough_checked_ratio": ("checked", "trajectories"),
    "reencoding_differs_ratio": ("reencoding_differs", "checked"),
    "images_checked_ratio": ("images_checked", "image_rows"),
    "images_differ_ratio": ("images_differ", "image_rows"),
    "fallback_row_ratio": ("fallback_rows", "rows_seen"),
    "on_policy_token_ratio": ("on_policy_tokens", "tokens"),
    "experimental/sign_imbalance": ("shift", "abs_shift"),
    **{
        f"experimental/{name}_{sign}": (f"{name}_{sign}", sign)
        for name in ("contribution_ppo", "contribution_total", "clipped_ratio")
        for sign in ("positive", "negative")
    },
}
_PEAKS = ("abs_diff_max", "partial_span_max")
# A user's mean under one of these names, or under guard/ or fallback/, is logged as custom/NAME.
_RESERVED = {*_RATIOS, *_PEAKS, "k3_on_policy", "ess", "seconds", "errors", "capture_failures", "recompute_skipped"}


def tally_inputs(batch: Batch, trainer_side: bool) -> None:
    """Counts what `health.refuse_bad_input` needs to tell log-probs from filler and from probabilities."""
    batch.accumulator.add("rows", batch.lengths.sign())
    may_be_positive = batch.highest > 0
    sides = {"rollout_log_probs": batch.rollout_log_probs}
    if trainer_side:
        sides["old_log_probs"] = batch.old_log_probs
    # The totals matter only where one of them is 0, and with no log-prob above 0 one row can rule that out.
    firsts = {name: values[:1] * batch.float_mask[:1] for name, values in sides.items()}
    one_row_will_do = not may_be_positive and all(first.any() for first in firsts.values())
    for name, values in sides.items():
        batch.accumulator.add(f"{name}_max", values * batch.float_mask if may_be_positive else values.new_zeros(1, 1))
        if one_row_will_do:
            batch.accumulator.add(f"{name}_total", firsts[name])
        else:
            batch.accumulator.add_product(f"{name}_total", values, batch.float_mask)


def tally_mismatch(batch: Batch, on_policy: Tensor | None = None) -> None:
    add = batch.accumulator.add
    non_finite = batch.sampled_lengths - batch.lengths
    add("sampled", batch.sampled_lengths)
    add("tokens", batch.lengths)
    add("sequences", batch.lengths.sign())
    add("non_finite", non_finite)

    clamped = batch.clamped_log_ratio
    extreme = non_finite
    if clamped is not batch.log_ratio:
        extreme = extreme + above(batch.gap, LOG_RATIO_LIMIT).sum(-1, keepdim=True)
    add("abs_diff", batch.gap)
    add("abs_diff_max", batch.widest_gaps)
    add("extreme", extreme)
    add("differing", batch.gap.sign())

    add("k1", -clamped.sum(-1, keepdim=True))
    batch.accumulator.add_product("k2", clamped, clamped, scale=0.5)
    add("k3", batch.k3_sums)
    if on_policy is None:
        add("on_policy_tokens", batch.lengths)
        add("on_policy_k3", batch.k3_sums)
    else:
        current = as_float(on_policy) * batch.float_mask
        add("on_policy_tokens", current)
        add("on_policy_k3", current * batch.k3)


def tally_kept_before_policy(batch: Batch, weights: Tensor) -> Tensor:
    """Returns the counts behind `denominator: kept`, which drops that need θ never change. Returns each row's."""
    kept = weights.sign().sum(-1, keepdim=True)
    batch.accumulator.add("tokens_before_policy", kept)
    batch.accumulator.add("sequences_before_policy", kept.sign())
    return kept


def tally_weights(batch: Batch, weights: Tensor, kept: Tensor | None = None) -> None:
    """Adds up statistics of the final weights. `kept` is each row's count of non-zero weights, if already known."""
    add = batch.accumulator.add
    offered = batch.sampled_lengths
    kept = weights.sign().sum(-1, keepdim=True) if kept is None else kept
    add("offered_tokens", offered)
    add("dropped_tokens", offered - kept)
    add("offered_sequences", offered.sign())
    add("dropped_sequences", offered.sign() - kept.sign())
    add("weighted_tokens", batch.lengths)
    add("weight", weights)
    add("squared_weight", weights.square())


@torch.no_grad()
def tally_policy(batch: Batch, with_advantages: bool = True, clip_range: tuple[float, float] | None = None) -> None:
    """Adds up statistics of r_ppo, and of the loss contribution C(r) = -(r - 1)·A for each sign of the advantage."""
    add = batch.accumulator.add
    log_ratio = clamp(batch.ppo_log_ratio)
    ratio = log_ratio.exp()
    add("ppo_tokens", batch.lengths)
    add("ppo_k1", -log_ratio)
    add("ppo_k3", k3(ratio))
    if not with_advantages:
        return
    advantages = batch.advantages * batch.float_mask
    ppo = -log_ratio.expm1() * advantages
    total = -clamp(log_ratio + batch.log_ratio).expm1() * advantages
    add("shift", total - ppo)
    add("abs_shift", (total - ppo).abs())
    signs = {"positive": above(advantages, 0), "negative": below(advantages, 0)}
    for sign, tokens in signs.items():
        add(sign, tokens)
        add(f"contribution_ppo_{sign}", ppo * tokens)
        add(f"contribution_total_{sign}", total * tokens)
    if clip_range:
        add("clipped_ratio_negative", below(ratio, clip_range[0]) * signs["negative"])
        add("clipped_ratio_positive", above(ratio, clip_range[1]) * signs["positive"])


def version_sums(spans: Iterable[int]) -> Sums:
    """Returns totals over trajectories, each given as its last weight version minus its first."""
    spans = list(spans)
    if not spans:
        return {}
    return {"versioned": len(spans), "partial": sum(span != 0 for span in spans), "partial_span_max": max(spans)}


def report(sums: Mapping[str, float]) -> dict[str, float]:
    """Returns the metrics that `sums` supports, all finite. A mean over nothing is 0."""
    ratios = dict(_RATIOS)
    for name in (key.removeprefix("mean/") for key in sums if key.startswith("mean/")):
        is_taken = name in _RESERVED or name.startswith(("guard/", "fallback/"))
        ratios[f"custom/{name}" if is_taken else name] = (f"mean/{name}", f"count/{name}")
    if sums.get("on_policy_tokens"):  # 0 would read as "no mismatch" in a batch that is all stale
        ratios["k3_on_policy"] = ("on_policy_k3", "on_policy_tokens")
    values = {name: _ratio(sums[top], sums[bottom]) for name, (top, bottom) in ratios.items() if top in sums}
    values.update({name: sums[name] for name in _PEAKS if name in sums})
    if "weight" in sums:
        values["ess"] = min(1.0, _ratio(sums["weight"] ** 2, sums["weighted_tokens"] * sums["squared_weight"]))
        values.setdefault("is_clip_ratio", 0.0)
    return {f"tim/{name}": float(value) for name, value in values.items()}


def _ratio(top: float, bottom: float) -> float:
    return top / bottom + 0.0 if bottom else 0.0  # adding 0.0 turns -0.0 into 0.0
