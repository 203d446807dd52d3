"""How much of a batch's k3 comes from each source, and what is left once that is removed."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tim_plugin.data.diagnoses import Part
from tim_plugin.data.findings import Finding
from tim_plugin.doctor.live.experiments import Experiments
from tim_plugin.doctor.rows import Array
from tim_plugin.doctor.table import TINY, k3_of
from tim_plugin.hf.settings import HeadSettings

LAG = "weight lag"
SAMPLING = "sampling settings"
FAULT = "the fault"
ROUTING = "routing"
HEAD = "the head's precision"
DECODE = "decode against prefill"
NOISE = "the trainer's own noise"
KERNELS = "kernels"
_EXACT = "+tim@tim=exact"
_FIXES = {
    LAG: "trainer.v1.trainer_mode=sync",
    FAULT: "see the finding",
    ROUTING: "++tim.routing_replay=true",
    HEAD: "++tim.fp32_lm_head=true",
}
_OF_SAMPLER = ("truncated_sampling", "temperature", "logits_processor")
_ALIKE = 0.6  # prefill stands for decoding if it is at least this share as far from the trainer
_FLIPS = 1.6  # the most by which flipped experts raise a usual token's |d|
_BLOCK = 32  # tokens whose distributions are held in float64 at a time


def split(experiments: Experiments, findings: Sequence[Finding], sampler_shift: Array) -> tuple[float, list[Part]]:
    """Returns the k3, and its parts, the largest first."""
    case = experiments.case
    table = experiments.table
    own = float(table.k3.mean())
    rest = float(k3_of(table.d - sampler_shift).mean())
    if case.replays_sets and table.rows[0].trainer is None:
        own = rest
    total = own if case.k3 is None else case.k3
    current = own if case.k3 is None else case.current_k3
    if current is None:  # every token lags, so the sides can be compared only as they are now
        if "prefill" not in experiments.columns:
            return total, []
        current = float(k3_of(_between(experiments, "alone", "prefill")).mean())
    current = min(current, total)
    sizes = {LAG: total - current}
    fixes = dict(_FIXES)
    sampling = [finding for finding in findings if finding.cause in _OF_SAMPLER]
    sizes[SAMPLING] = current * max(1 - rest / max(own, TINY), 0) if sampling else 0.0
    is_truncation = [finding.cause for finding in sampling] == ["truncated_sampling"]
    fixes[SAMPLING] = "++tim.sampling_replay=true" if is_truncation else _FIXES[FAULT]
    left = current - sizes[SAMPLING]
    if any(
        finding.share and finding not in sampling for finding in findings
    ):  # rounding cannot be measured beside a fault
        usual = min(float(k3_of(_between(experiments, "alone", "shaken")).mean()), left)
        name = "quantisation" if findings[0].cause == "precision" else FAULT
        sizes |= {name: left - usual, KERNELS: usual}
        fixes[name] = _FIXES[FAULT]
    else:
        gap = case.current_gap
        if gap is None or sampling:
            if table.lag.any():
                d = _between(experiments, "alone", "prefill")
            else:
                d = table.d - sampler_shift
            gap = float(np.abs(d).mean())
        removable = {ROUTING: 0.0, HEAD: 0.0}
        with experiments.attempt("the shares of routing and of the head"):
            removable |= _removable(experiments, left, gap)
        sizes |= removable | _arithmetic(experiments, sampler_shift, left - sum(removable.values()))
    # Exact mode removes every difference of arithmetic at once.
    after_exact = sum(size for name, size in sizes.items() if name not in (ROUTING, HEAD, DECODE, NOISE, KERNELS))
    parts = [
        Part(name, size, fixes[name], max(total - size, 0)) if name in fixes else Part(name, size, _EXACT, after_exact)
        for name, size in sizes.items()
    ]
    return total, sorted(parts, key=lambda part: -part.k3)


def _between(experiments: Experiments, left: str, right: str) -> Array:
    """Returns the difference of two columns, as it would be at the run's temperature."""
    columns = experiments.columns
    return (
        np.nan_to_num(columns[left] - columns[right])
        * experiments.temperature
        / experiments.table.info.effective_temperature
    )


def _arithmetic(experiments: Experiments, sampler_shift: Array, left: float) -> dict[str, float]:
    """These three overlap, since each compares two roundings. So they share what is left by their sizes."""
    if "prefill" not in experiments.columns:
        return {KERNELS: left}
    table = experiments.table
    across = _between(experiments, "replayed" if "replayed" in experiments.columns else "alone", "prefill")
    gaps = {
        DECODE: np.zeros(1) if table.lag.any() else table.d - sampler_shift - across,
        NOISE: _between(experiments, "batch", "alone"),
        KERNELS: _between(experiments, "alone", "prefill"),
    }
    sizes = {name: float(k3_of(gap).mean()) for name, gap in gaps.items()}
    if not any(sizes.values()):
        return sizes | {KERNELS: left}
    return {name: left * size / sum(sizes.values()) for name, size in sizes.items()}


def _removable(experiments: Experiments, k3: float, gap: float) -> dict[str, float]:
    """Returns how much of a batch's `k3` replay and a float32 head would remove. `gap` is its mean |d|.

    A few flipped experts can make most of k3, and a few rows hold too many of those or too few. So what is measured
    is the divergence without them, which varies little, and that is scaled to the batch by mean |d|, which they
    hardly move. Routing has the rest.
    """
    measured = [_divergences(experiments, "prefill", "")]
    if "decoded prefill" in experiments.hidden:
        measured.append(_divergences(experiments, "decoded prefill", "decoded "))
    if not all(map(len, measured)):
        return {}
    # An engine with the trainer's own kernels hardly differs from it by prefill.
    if measured[0][:, 0].mean() < _ALIKE * measured[-1][:, 0].mean():
        measured = measured[1:]
    tokens = torch.cat(measured)
    _, distance, routed, widened = tokens.mean(0).tolist()
    if not routed > 0:
        return {}
    distance *= float((tokens[:, 0] / tokens[:, 1]).nanmedian().clamp(1, _FLIPS))
    if experiments.has_free_routers:
        steady = min(k3, routed * (gap / distance) ** 2)
    else:
        steady = k3
    return {ROUTING: k3 - steady, HEAD: steady * max(1 - widened / routed, 0)}


def _divergences(experiments: Experiments, engine: str, prefix: str) -> Tensor:
    """Returns, for each token, over the whole vocabulary: mean |d| as the run is; and with the engine's routes, mean
    |d|, the KL divergence, and that divergence with a float32 head.
    """
    hidden = experiments.hidden
    info = experiments.table.info
    engines, trainers = experiments.case.dtypes
    names = [engine, f"{prefix}alone", f"{prefix}routed" if f"{prefix}routed" in hidden else f"{prefix}alone"]
    if not all(name in hidden for name in names):
        return torch.zeros(0, 4)
    outputs = {name: experiments.project(hidden[name]).split(_BLOCK) for name in set(names)}
    head = HeadSettings.of(experiments.case.declared)
    parts = []

    def log_probs(values: Tensor, dtype: torch.dtype) -> Tensor:
        values = values if info.fp32_lm_head else values.to(dtype)
        return (head.apply(values.double()) / info.effective_temperature).log_softmax(-1)

    def kl(q: Tensor, p: Tensor) -> Tensor:
        return (q.exp() * (q - p)).sum(-1)

    for ours, alone, routed in zip(*map(outputs.get, names), strict=True):
        q = log_probs(ours, engines)
        free = log_probs(alone, trainers)
        replayed = log_probs(routed, trainers)
        distances = [(q.exp() * (q - p).abs()).sum(-1) for p in (free, replayed)]
        widened = kl(log_probs(ours, torch.float32), log_probs(routed, torch.float32))
        parts.append(torch.stack([*distances, kl(q, replayed), widened], -1))
    return torch.cat(parts)
