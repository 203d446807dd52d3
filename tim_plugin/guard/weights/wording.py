"""Puts the faults of a sync into words, with one finding for each kind."""

import enum
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tim_plugin.data.findings import Finding
from tim_plugin.guard.weights.entries import Entry
from tim_plugin.guard.weights.holdings import Holding
from tim_plugin.guard.weights.layouts import Outcome
from tim_plugin.guard.weights.sums import MODULUS

_STALE = "stale_weights"
_WRONG = "wrong_weights"
_FIX_STALE = (
    "Repair the weight sync: check that it runs after every update and reaches every replica, that waking from sleep "
    "does not reload the checkpoint, and that a LoRA adapter is sent and used, or merged with "
    "actor_rollout_ref.model.lora.merge=true."
)
_FIX_WRONG = (
    "The engine's loader put other values there than it was sent. Check how it maps these names, the order of "
    "shards and experts, the dtype in transit, and what it does to weights after loading or on waking from sleep."
)
_FIX_BUFFER = (
    "The engine lost or changed a buffer that the trainer does not send, as can happen when it frees memory to "
    "sleep. Try actor_rollout_ref.rollout.free_cache_engine=false, and check how the engine restores its buffers."
)
_FIX_FROZEN = (
    "Check that the sync reaches these tensors, and that the engine quantises or transforms them again afterwards. "
    "If it does, its rounding swallows every update, as where a checkpoint starts on the quantiser's levels."
)
_FIX_UNSENT = "Have the trainer export these tensors, under names that the engine's loader knows."


class Kind(enum.Enum):
    """The cause, what the engine does, and the fix."""

    NO_ADAPTER = _STALE, "holds no LoRA adapter, so it samples from the base model", _FIX_STALE
    NO_MATCH = _STALE, "holds no tensor under a name that was sent, so nothing is checked", _FIX_UNSENT
    STALE = _STALE, "still holds version {version} of {names}", _FIX_STALE
    FROZEN = _STALE, "still holds what it made of version {version} of {names}", _FIX_FROZEN
    UNSENT = _STALE, "was sent nothing for {names}", _FIX_UNSENT
    WRONG = _WRONG, "holds other values than were sent in {names}", _FIX_WRONG
    BUFFER = _WRONG, "has other values than at first in the buffer {names}", _FIX_BUFFER


class Fault(NamedTuple):
    kind: Kind
    holding: Holding | None = None
    ranks: Sequence[int] = ()
    version: int | None = None


def describe(faults: list[Fault], subject: str, sent: Mapping[str, Entry], ranks: int, total: int) -> list[Finding]:
    """`total` is the bytes that the engine holds on all its `ranks`."""
    findings = []
    for kind in Kind:
        if ours := [fault for fault in faults if fault.kind is kind]:
            cause, text, fix = kind.value
            held = [(fault.holding, fault.ranks) for fault in ours if fault.holding]
            [(version, _)] = Counter(fault.version for fault in ours).most_common(1)
            names = listed([f"{_name(holding)} on {_ranks(wrong, ranks)}" for holding, wrong in held])
            evidence = f"{subject} {text.format(version=version, names=names)}."
            if kind is Kind.WRONG:
                evidence += _what_instead(held[0][0], sent)
            share = min(sum(holding.bytes for holding, _ in held) / total, 1) if held else 1
            findings.append(Finding(cause, "engine", share, evidence, fix, "proof"))
    return findings


def listed(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _name(holding: Holding) -> str:
    """With the first expert that is wrong."""
    experts = holding.first.experts
    if not experts or (holding.wrong_ranks and not holding.wrong_places):
        return holding.name
    return holding.name.replace("experts.", f"experts.{experts[min(holding.wrong_places, default=0)]}.", 1)


def _ranks(wrong: Sequence[int], ranks: int) -> str:
    if len(wrong) == ranks > 2:
        return f"all {ranks} ranks"
    return " and ".join(f"rank {rank}" for rank in wrong)


def _what_instead(holding: Holding, sent: Mapping[str, Entry]) -> str:
    name, place, dtype = _name(holding), min(holding.wrong_places, default=0), holding.first.dtype
    if holding.outcome == Outcome.REORDERED:
        return f" {name} has the right values in other places than before."
    for rounding in ("bfloat16", "float16"):
        if (rounded := holding.compare(holding.parts, rounding)) and rounded.outcome == Outcome.EQUAL:
            return f" {name} is {dtype}, and has passed through {rounding} on its way."
    if holding.wrong_ranks and not holding.wrong_places:  # the expert is not known
        return ""
    totals = {rank: int(shard.sums[shard.dtype].total[place]) for rank, shard in holding.shards.items()}
    for rank in holding.wrong_ranks:
        if twins := [other for other in totals if other not in holding.wrong_ranks and totals[other] == totals[rank]]:
            return f" There, rank {rank} holds the shard of rank {twins[0]}."
    if not (total := sum(totals.values()) % MODULUS):
        return f" {name} is all zeros."
    if (experts := holding.first.experts) and all(dtype in part.sums for part in holding.parts):
        for expert, *parts in zip(experts, *(part.sums[dtype].total for part in holding.parts), strict=True):
            if sum(parts) % MODULUS == total and expert != experts[place]:
                return f" {name} holds what was sent for expert {expert}."
    for origin, entry in sent.items():
        if not entry.experts and dtype in entry.sums and entry.sums[dtype].total[0] == total:
            is_own = any(entry is part for part in holding.parts)
            return " Its shards are on the wrong ranks." if is_own else f" {name} holds what was sent for {origin}."
    return ""
