"""Judges a batch from its totals: what is refused, and what earns a warning."""

import math
from collections.abc import Mapping

from tim_plugin.config import TimConfig
from tim_plugin.errors import TimError

BAD_WEIGHTS = "bad_weights/"
# Rounding can put a log-prob slightly above 0.
LOG_PROB_LIMIT = 1e-3
# Zeros are a confident answer if the other side's mean log-prob is above log(top_p) plus this.
_CONFIDENT = -0.1
# Assumed where the caller does not say how the tokens were sampled.
_USUAL_TOP_P = 0.9
_HIGH_DROP_RATIO = 0.3
# The spread of Σd at which a few sequences take nearly all the weight: unclipped, ESS is about exp(-spread²).
_COLLAPSED_SPREAD = 2.0


def refuse_bad_input(sums: Mapping[str, float]) -> None:
    """Raise if the totals show values that cannot be what they are given as."""
    if problem := bad_log_probs(sums) or bad_advantages(sums) or bad_weights(sums):
        raise TimError(problem)


def bad_log_probs(sums: Mapping[str, float], top_p: float = _USUAL_TOP_P) -> str | None:
    """Returns what is wrong with them, if the totals show that they are no log-probs."""
    sides = [name for name in ("rollout_log_probs", "old_log_probs") if f"{name}_max" in sums]
    for name in sides:
        if sums[f"{name}_max"] > LOG_PROB_LIMIT:
            return (
                f"{name} holds {sums[f'{name}_max']:.4g} at a sampled token, but a log-prob is at most 0. "
                "Check that these are not probabilities, logits or negated log-probs."
            )
    # A token that is alone in the nucleus has a log-prob of exactly 0, and a probability of at least top_p.
    confident = (_CONFIDENT + math.log(top_p)) * sums.get("tokens", 0)
    for name in sides:
        is_zero = sums["rows"] and sums[f"{name}_total"] == 0 and sums[f"{name}_max"] == 0
        if is_zero and min(sums[f"{side}_total"] for side in sides) < confident:
            return (
                f"{name} is 0 at every sampled token of the batch, where the other side is unsure, so it is filler. "
                "Check that real log-probs are returned, and that sampling is not greedy (temperature 0 or top_k=1)."
            )
    return None


def bad_advantages(sums: Mapping[str, float]) -> str | None:
    if count := sums.get("non_finite_advantages"):
        return f"advantages is NaN or infinite at {count:.0f} sampled tokens. Check the rewards."
    return None


def bad_weights(sums: Mapping[str, float]) -> str | None:
    for key, count in sums.items():
        if key.startswith(BAD_WEIGHTS) and count:
            return (
                f"the correction {key.removeprefix(BAD_WEIGHTS)!r} returned a negative or non-finite weight "
                f"for {count:.0f} sampled tokens; weights must be finite and at least 0"
            )
    return None


def all_dropped(sums: Mapping[str, float]) -> bool:
    return sums.get("offered_tokens", 0) > 0 and sums["dropped_tokens"] == sums["offered_tokens"]


def drop_advice(config: TimConfig, sums: Mapping[str, float]) -> str:
    """Returns what dropped the tokens, and what to do about it."""
    causes = [f"tim.corrections.{name}" for name in config.corrections if sums.get(f"mean/{name}/dropped_token_ratio")]
    if not causes:
        return "The log-probs are not finite: check the engine and the trainer for overflow."
    if sums.get("tokens"):
        measured = f"The batch's k3 is {sums['k3'] / sums['tokens']:.2g}. "
    else:
        measured = ""
    return f"{measured}Loosen {' and '.join(causes)}, or reduce the mismatch: a large one is usually a bug."


def concerns(config: TimConfig, sums: Mapping[str, float]) -> dict[str, str]:
    """Returns the warnings that these totals call for, by kind."""
    found = {}
    if all_dropped(sums):
        found["dropped"] = f"Every token was dropped, so the policy gradient is zero. {drop_advice(config, sums)}"
    elif sums.get("offered_tokens"):
        tokens, sequences = (sums[f"dropped_{unit}"] / sums[f"offered_{unit}"] for unit in ("tokens", "sequences"))
        if max(tokens, sequences) > _HIGH_DROP_RATIO:
            found["dropped"] = (
                f"{sequences:.0%} of sequences were rejected and {tokens:.0%} of tokens dropped. "
                f"{drop_advice(config, sums)}"
            )
    if sums.get("non_finite"):
        found["non_finite"] = (
            f"{sums['non_finite']:.0f} of {sums['sampled']:.0f} sampled tokens have a NaN, infinite or floored "
            f"log-prob, and were {'dropped' if sums.get('dropped_tokens') else 'left to the loss as they are'}."
        )
    if problem := bad_advantages(sums):
        found["advantages"] = problem
    if sums.get("checked", 0) < sums.get("trajectories", 0):
        found["unchecked"] = (
            f"{sums['trajectories'] - sums['checked']:.0f} of {sums['trajectories']:.0f} trajectories were not "
            "followed through the framework's engine client, so their tokens were not checked and their weight "
            "versions are unknown."
        )
    if config.corrections.get("tis", {}).get("level") == "sequence" and sums.get("sequences"):
        spread = math.sqrt(2 * sums["k2"] / sums["sequences"] + (sums["k1"] / sums["sequences"]) ** 2)
        if spread > _COLLAPSED_SPREAD:
            found["collapsed"] = (
                f"Sequence-level weights have collapsed: their logarithms spread by about {spread:.1f}, so most are "
                "near 0 or at the bound. Use token level: ++tim.corrections.tis.level=token"
            )
    return found
