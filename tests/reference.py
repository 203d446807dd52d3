"""The corrections and metrics from their definitions, in Python floats, sharing no code with the package.

A batch is a list of rows, and a row a list of its sampled tokens.
"""

import math
from statistics import fmean
from typing import NamedTuple


class Token(NamedTuple):
    rollout: float
    old: float
    theta: float = 0.0
    advantage: float = 0.0

    @property
    def d(self):
        return self.old - self.rollout


def rows_of(mask, *tensors):
    columns = [tensor.detach().double().tolist() for tensor in tensors]
    return [
        [Token(*(column[i][j] for column in columns)) for j, sampled in enumerate(row) if sampled]
        for i, row in enumerate(mask.tolist())
    ]


def clamp(value):
    return max(-20.0, min(20.0, value))


ESTIMATORS = {
    "k1": lambda log_q: -clamp(log_q),
    "k2": lambda log_q: clamp(log_q) ** 2 / 2,
    "k3": lambda log_q: math.expm1(clamp(log_q)) - clamp(log_q),
}


def tis_ratios(row, level):
    total = sum(token.d for token in row)
    return [math.exp(clamp({"token": t.d, "sequence": total, "geometric": total / len(row)}[level])) for t in row]


def tis(rows, level="token", action="clip", lower=None, upper=2.0):
    low, high = lower or 0.0, upper or math.inf

    def weight(ratio):
        return min(max(ratio, low), high) if action == "clip" else ratio * (low <= ratio <= high)

    return [[weight(ratio) for ratio in tis_ratios(row, level)] for row in rows]


def row_level(batches, floor):
    """Each batch, oldest first, is its rows' scores and their lengths."""
    terms = [
        (0.8**age * n / (n + 32), math.log(max(score, floor)))
        for age, batch in enumerate(reversed(batches))
        for score, n in zip(*batch, strict=True)
        if n
    ]
    return math.exp(sum(weight * log for weight, log in terms) / sum(weight for weight, _ in terms)) if terms else floor


def typical_rows(rows, score, uses_policy, earlier=(), in_forward_pass=False):
    """`threshold: auto`. `earlier` are the run's earlier batches, which in a forward pass set the level alone."""

    def measured(batch):
        return [score(row) if row else 0.0 for row in batch], [len(row) for row in batch]

    scores, lengths = measured(rows)
    batches = [measured(batch) for batch in earlier] + ([] if in_forward_pass else [(scores, lengths)])
    level = row_level(batches, floor=1e-3 if uses_policy else 2e-4)
    excess = {i: scores[i] / (5 * level * (1 + 32 / n)) for i, n in enumerate(lengths) if n}
    worst = sorted(excess, key=lambda i: -excess[i])[: max(1, len(excess) // 5)]
    return [[float(i not in worst or excess[i] <= 1)] * n for i, n in enumerate(lengths)]


def signed_mean_score(values):
    return abs(fmean(values)) / math.sqrt(1 + 1024 / len(values))


def sequence_rejection(rows, threshold, ratio="corr", estimator="k3", reduce="mean", **run):
    def estimates(row):
        return [ESTIMATORS[estimator](t.d if ratio == "corr" else t.theta - t.old) for t in row]

    def score(row):
        if reduce == "max":
            return max(map(abs, estimates(row))) / math.log(len(row) + 32)
        return signed_mean_score(estimates(row)) if estimator == "k1" else fmean(estimates(row))

    def keeps(row):
        reduced = {"mean": fmean, "sum": sum, "max": lambda v: max(map(abs, v))}[reduce](estimates(row))
        return abs(reduced) <= threshold

    if threshold == "auto":
        return typical_rows(rows, score, ratio == "ppo", **run)
    return [[float(keeps(row))] * len(row) if row else [] for row in rows]


def m2po(rows, threshold=0.04, variant="mismatch"):
    moments = {}
    for i, row in enumerate(rows):
        for j, token in enumerate(row):
            log_ratio = token.d if variant == "mismatch" else token.theta - token.rollout
            with_advantage = (token.advantage > 0 and log_ratio > 0) or (token.advantage < 0 and log_ratio < 0)
            if variant == "mismatch" or with_advantage:
                moments[i, j] = log_ratio**2
    weights = [[1.0] * len(row) for row in rows]
    while len(moments) > (variant == "mismatch") and fmean(moments.values()) > threshold:
        i, j = max(moments, key=lambda place: (moments[place], place))  # of equal ones, the later
        weights[i][j] = 0.0
        del moments[i, j]
    return weights


def opsm(rows, delta=0.1, behavior="rollout"):
    def drops(row):
        return fmean(t.advantage for t in row) < 0 and fmean(getattr(t, behavior) - t.theta for t in row) > delta

    return [[float(not drops(row))] * len(row) if row else [] for row in rows]


def binary_divergence(p, q, measure):
    p, q = (min(max(value, 1e-6), 1 - 1e-6) for value in (p, q))

    def kl(a, b):
        return a * math.log(a / b) + (1 - a) * math.log((1 - a) / (1 - b))

    return {"tv": abs(p - q), "kl": kl(q, p), "max_kl": max(kl(q, p), kl(p, q))}[measure]


def divergence_gate(rows, threshold, measure="tv", level="token", policy="old", direction="any", **run):
    def score(row):
        sides = [(math.exp(t.old if policy == "old" else t.theta), math.exp(t.rollout)) for t in row]
        return fmean(binary_divergence(p, q, measure) for p, q in sides)

    if threshold == "auto":
        return typical_rows(rows, score, policy == "current", **run)

    def keeps(row):
        sides = [(math.exp(t.old if policy == "old" else t.theta), math.exp(t.rollout)) for t in row]
        values = [binary_divergence(p, q, measure) for p, q in sides]
        if level == "sequence":
            return [fmean(values) <= threshold] * len(row)
        pushed = [direction == "any" or t.advantage * (p - q) > 0 for t, (p, q) in zip(row, sides, strict=True)]
        return [value <= threshold or not away for value, away in zip(values, pushed, strict=True)]

    return [list(map(float, keeps(row))) if row else [] for row in rows]


def ratio_gate(rows, level="token", lower=None, upper=None, **run):
    if lower == upper == "auto":
        return typical_rows(rows, lambda row: signed_mean_score([t.d for t in row]), False, **run)

    def keeps(row):
        ratios = tis_ratios(row, "geometric" if level == "geometric" else "token")
        inside = [(lower or 0) <= ratio <= (upper or math.inf) for ratio in ratios]
        return [all(inside)] * len(row) if level == "veto" else inside

    return [list(map(float, keeps(row))) for row in rows]


def centering(p, q, rule=None):
    """c_v for the probabilities of one position's top tokens, and the weight f as a function of a ratio."""

    def f(ratio):
        return 1.0 if rule is None else tis([[Token(0.0, math.log(ratio))]], **rule)[0][0]

    rho = max(1 - sum(q), 1e-6) / max(1 - sum(p), 1e-6)
    return [q_v * f(p_v / q_v) - rho * f(1 / rho) * p_v for p_v, q_v in zip(p, q, strict=True)], f


METHODS = {
    "divergence_gate": divergence_gate,
    "ratio_gate": ratio_gate,
    "tis": tis,
    "sequence_rejection": sequence_rejection,
    "m2po": m2po,
    "opsm": opsm,
}


def weights(rows, corrections, methods=METHODS):
    factors = [methods[name](rows, **options) for name, options in corrections.items()]
    return [[math.prod(factor[i][j] for factor in factors) for j in range(len(row))] for i, row in enumerate(rows)]


def mismatch_metrics(rows):
    d = [token.d for row in rows for token in row]
    return {
        **{f"tim/{name}": fmean(map(estimator, d)) for name, estimator in ESTIMATORS.items()},
        "tim/abs_diff_mean": fmean(map(abs, d)),
        "tim/abs_diff_max": max(map(abs, d)),
    }


def weight_metrics(row_weights):
    flat = [weight for row in row_weights for weight in row]
    return {
        "tim/ess": fmean(flat) ** 2 / fmean(w * w for w in flat) if any(flat) else 0.0,
        "tim/dropped_token_ratio": fmean(weight == 0 for weight in flat),
        "tim/rejected_sequence_ratio": fmean(not any(row) for row in row_weights if row),
    }


def policy_metrics(rows):
    tokens = [token for row in rows for token in row]

    def contribution(token, base):
        return -(math.exp(token.theta - getattr(token, base)) - 1) * token.advantage

    shifts = [contribution(token, "rollout") - contribution(token, "old") for token in tokens]
    metrics = {f"tim/ppo_{k}": fmean(ESTIMATORS[k](t.theta - t.old) for t in tokens) for k in ("k1", "k3")}
    metrics["tim/experimental/sign_imbalance"] = sum(shifts) / sum(map(abs, shifts)) if any(shifts) else 0.0
    for name, base in (("ppo", "old"), ("total", "rollout")):
        for sign, factor in (("positive", 1), ("negative", -1)):
            values = [contribution(token, base) for token in tokens if token.advantage * factor > 0]
            metrics[f"tim/experimental/contribution_{name}_{sign}"] = fmean(values) if values else 0.0
    return metrics
