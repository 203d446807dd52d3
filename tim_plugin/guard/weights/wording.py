"""Puts the faults of a sync into words, with one finding for each kind."""

from collections import Counter
from collections.abc import Mapping, Sequence

from tim_plugin.data.findings import Finding
from tim_plugin.guard.weights.entries import Entry
from tim_plugin.guard.weights.faults import Fault, Kind
from tim_plugin.guard.weights.layouts import Outcome
from tim_plugin.guard.weights.sharded import ShardedParam
from tim_plugin.guard.weights.sums import MODULUS

_STALE = "stale_weights"
_WRONG = "wrong_weights"
_FIX_STALE = (
    "Repair the weight sync: check that it runs after every update and reaches every replica, that waking from sleep "
    "does not reload the checkpoint, and that a LoRA adapter is sent and used, or merged with "
    "actor_rollout_ref.model.lora.merge=true."
)
_FIX_WRONG = (
    "The engine's loader stored values that differ from those sent. Check how it maps these names, the order of "
    "shards and experts, the dtype in transit, and what it does to weights after loading or on waking from sleep."
)
_FIX_BUFFER = (
    "The engine lost or changed a buffer that the trainer does not send, as can happen when it frees memory to "
    "sleep. Try actor_rollout_ref.rollout.free_cache_engine=false, and check how the engine restores its buffers."
)
_FIX_FROZEN = (
    "Check that the sync reaches these tensors, and that the engine quantises or transforms them again afterwards. "
    "If it does, quantisation rounds every update away, which happens when a checkpoint's weights start exactly on "
    "the quantiser's levels."
)
_FIX_UNSENT = "Have the trainer export these tensors, under names that the engine's loader knows."
_FIX_COPY = (
    "The engine derived this tensor from its weights once, and computes with it. Have the loader derive it again "
    "after each sync, into the same memory, or use a version of the engine that does."
)
_FIX_MOVED = (
    "The loader replaced these tensors, and the graphs go on reading the old memory. Have it copy into them instead, "
    "or set actor_rollout_ref.rollout.enforce_eager=true."
)
_FIX_SCALE = (
    "Check that the sync sends the scales under the names that the engine's loader knows, and that nothing resets "
    "them after loading or on waking from sleep."
)
# For each kind of fault: the cause, what the engine does, and the fix.
_WORDS = {
    Kind.NOTHING_SENT: (_STALE, "was sent no tensor by the trainer", _FIX_STALE),
    Kind.NO_ADAPTER: (_STALE, "holds no LoRA adapter, so it samples from the base model", _FIX_STALE),
    Kind.NO_MATCH: (_STALE, "holds no tensor under a name that was sent, so nothing is checked", _FIX_UNSENT),
    Kind.STALE: (_STALE, "still holds version {version} of {names}", _FIX_STALE),
    Kind.FROZEN: (
        _STALE,
        "has not changed its quantised or transformed copy of {names} since version {version}",
        _FIX_FROZEN,
    ),
    Kind.UNSENT: (_STALE, "was sent nothing for {names}", _FIX_UNSENT),
    Kind.STALE_COPY: (_STALE, "has not updated its derived copy {names}", _FIX_COPY),
    Kind.MOVED: (_STALE, "has moved {names} to a new address since it captured its CUDA graphs", _FIX_MOVED),
    Kind.WRONG: (_WRONG, "holds values that differ from those sent in {names}", _FIX_WRONG),
    Kind.INVALID_SCALE: (_WRONG, "has quantisation scales that are zero, negative or NaN in {names}", _FIX_SCALE),
    Kind.LOST_CONSTANT: (_WRONG, "has lost the values of the buffer {names}", _FIX_BUFFER),
}


def describe(
    faults: Sequence[Fault],
    params: Sequence[ShardedParam],
    subject: str,
    sent: Mapping[str, Entry],
    ranks: int,
    total: int,
) -> list[Finding]:
    """`total` is the bytes that the engine computes with on all its `ranks`."""
    if not faults:
        return []
    by_rank = {(param.name, rank): param for param in reversed(params) for rank in param.shards}
    findings = []
    for kind, (cause, text, fix) in _WORDS.items():
        if not (alike := [fault for fault in faults if fault.kind is kind]):
            continue
        named = [(fault, by_rank[fault.name, fault.ranks[0]]) for fault in alike if fault.name]
        [(version, _)] = Counter(fault.version for fault in alike).most_common(1)
        names = listed([f"{_name(param, fault.expert)} on {_ranks(fault.ranks, ranks)}" for fault, param in named])
        evidence = f"{subject} {text.format(version=version, names=names)}."
        if kind is Kind.WRONG:
            evidence += _what_instead(named[0][1], sent)
        elif kind is Kind.STALE_COPY:
            evidence += f" {alike[0].name} is derived from {listed(alike[0].sources)}."
        share = min(sum(param.bytes for _, param in named) / total, 1) if named else 1
        findings.append(Finding(cause, "engine", share, evidence, fix, "proof"))
    return findings


def listed(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _name(param: ShardedParam, expert: int | None) -> str:
    if expert is None:
        return param.name
    return param.name.replace("experts.", f"experts.{expert}.", 1)


def _ranks(wrong: Sequence[int], ranks: int) -> str:
    if len(wrong) == ranks > 2:
        return f"all {ranks} ranks"
    return " and ".join(f"rank {rank}" for rank in wrong)


def _what_instead(param: ShardedParam, sent: Mapping[str, Entry]) -> str:
    name = _name(param, param.wrong_expert)
    place = min(param.wrong_places, default=0)
    dtype = param.first.dtype
    if param.outcome == Outcome.REORDERED:
        return f" {name} has the right values, but in a different order than before."
    for rounding in ("bfloat16", "float16"):
        if (rounded := param.compare(rounding)) and rounded.outcome == Outcome.EQUAL:
            return f" {name} is {dtype}, and has passed through {rounding} on its way."
    if param.wrong_ranks and not param.wrong_places:  # the expert is not known
        return ""
    totals = {rank: int(shard.own.total[place]) for rank, shard in param.shards.items()}
    for rank in param.wrong_ranks:
        if twins := [other for other in totals if other not in param.wrong_ranks and totals[other] == totals[rank]]:
            return f" There, rank {rank} holds the shard of rank {twins[0]}."
    if not (total := sum(totals.values()) % MODULUS):
        return f" {name} is all zeros."
    if (experts := param.first.experts) and param.has_sums(dtype):
        for expert, *parts in zip(experts, *(part.sums[dtype].total for part in param.parts), strict=True):
            if sum(parts) % MODULUS == total and expert != experts[place]:
                return f" {name} holds what was sent for expert {expert}."
    for origin, entry in sent.items():
        if not entry.experts and dtype in entry.sums and entry.sums[dtype].total[0] == total:
            is_own = any(entry is part for part in param.parts)
            if is_own:
                return " Its shards are on the wrong ranks."
            return f" {name} holds what was sent for {origin}."
    return ""
