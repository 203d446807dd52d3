"""Pairs each tensor that an engine holds, over its ranks, with what was sent for it."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from tim_plugin.guard.weights.entries import Entry, Mark, Role, restored_key
from tim_plugin.guard.weights.expert_groups import compare_groups
from tim_plugin.guard.weights.fingerprints import Fingerprint
from tim_plugin.guard.weights.layouts import Comparison, EmptyRanks, LayoutRules, Outcome, compare
from tim_plugin.guard.weights.names import ROTARY, Source, match, plain
from tim_plugin.guard.weights.splits import Matrix, divisors
from tim_plugin.guard.weights.sums import Sums

_VOCABULARY = re.compile(r"embed|head\.|\bwte\.")
# Engines keep the bias of experts that are split by columns on the first rank only.
_ON_FIRST_RANK = re.compile(r"\bexperts\.down_proj\.bias")
_SPLIT = re.compile(r"proj|experts|\bfc|sink")
# No engine pads a rank's share to a larger multiple, so a larger shard is never all padding.
_ALIGNMENT = 256

Shards = dict[int, Entry]


@dataclass
class ShardedParam:
    """A tensor, or those of a layer's experts that the same ranks hold."""

    name: str
    shards: Shards
    # What was sent for it, in order, and whether the names leave no doubt of that.
    parts: list[Entry] = field(default_factory=list)
    is_sure: bool = False
    outcome: Outcome = Outcome.UNKNOWN
    # The ranks, and the places among its experts, at which it is known not to be as sent.
    wrong_ranks: list[int] = field(default_factory=list)
    wrong_places: list[int] = field(default_factory=list)
    is_up_first: bool = False
    # The number of experts that were sent for its layer.
    sent_experts: int = 0

    @property
    def first(self) -> Entry:
        return next(iter(self.shards.values()))

    @property
    def memory(self) -> str:
        """Returns one name for all that share its memory."""
        return self.first.same_as or self.name

    @functools.cached_property
    def bytes(self) -> int:
        """An empty tensor stands for one that the engine keeps out of sight."""
        return sum(shard.bytes for shard in self.shards.values()) or sum(part.bytes for part in self.parts)

    @property
    def wrong_expert(self) -> int | None:
        """Returns the first, where that is known."""
        if not self.first.experts or (self.wrong_ranks and not self.wrong_places):
            return None
        return self.first.experts[min(self.wrong_places, default=0)]

    @property
    def has_open_order(self) -> bool:
        """Returns whether it has experts' gate and up projections, and nothing says which of them its kernel takes
        first.
        """
        return "w13" in self.name and not self.first.marks & (Mark.GATE_FIRST | Mark.UP_FIRST)

    def ranks_marked(self, mark: Mark) -> list[int]:
        return [rank for rank, shard in self.shards.items() if mark in shard.marks]

    def has_sums(self, key: str) -> bool:
        return bool(self.parts) and all(key in part.sums for part in self.parts)

    def compare(self, dtype: str) -> Comparison | None:
        """Compares with what was sent rounded to `dtype`, or quantised. None if its fingerprint lacks those sums."""
        keys = [_rounding(part.dtype, dtype) for part in self.parts]
        keyed = list(zip(self.parts, keys, strict=True))
        if not all(key in part.sums for part, key in keyed) or not self.first.size:
            return None
        sent = [Matrix(part.shape, part.sums[key], part.segments) for part, key in keyed]
        held = [Matrix(shard.shape, shard.own, shard.segments) for shard in self.shards.values()]
        rules = _rules(self.name, self.first.shape, self.is_up_first)
        result = compare(sent, held, rules)
        groups = [part.expert_groups[key] for part, key in keyed if part.expert_groups]
        if result.outcome == Outcome.EQUAL or len(groups) < len(sent):
            return result
        return compare_groups(result, sent, groups, held, rules)


def pair_up(sent: Mapping[str, Entry], ranks: Sequence[Fingerprint]) -> list[ShardedParam]:
    by_name: dict[str, Shards] = defaultdict(dict)
    for rank, held in enumerate(ranks):
        for name, entry in _with_experts_upright(held.entries).items():
            by_name[name][rank] = entry
    sent = _with_experts_upright(sent)
    offered = tuple(name for name, entry in sent.items() if entry.role != Role.ATTRIBUTE and not ROTARY.search(name))
    sources = match(offered, tuple(by_name))
    found = [param for name, shards in by_name.items() for param in _paired(name, shards, sources.get(name), sent)]
    # Memory with several names is compared under each name that was sent, or else stands under its first.
    sure = {param.memory for param in found if param.is_sure}
    return [param for param in found if param.is_sure or not (param.first.same_as or param.name in sure)]


def _paired(name: str, shards: Shards, source: Source | None, sent: Mapping[str, Entry]) -> list[ShardedParam]:
    if source is None:
        return [ShardedParam(name, shards)]
    experts = sent[source.options[0][0]].experts
    attempts = []
    for placed in _placements(shards, experts):
        attempts.append([_compared(name, cohort, source, sent) for cohort in _cohorts(placed, experts)])
        if all(param.outcome == Outcome.EQUAL for param in attempts[-1]):
            break
    return max(attempts, key=lambda params: sum(param.outcome * len(param.shards) for param in params))


def _compared(name: str, shards: Shards, source: Source, sent: Mapping[str, Entry]) -> ShardedParam:
    """Compares with the sent tensors, the order and the rounding that fit best."""
    unpaired = ShardedParam(name, shards)
    if unpaired.has_open_order:
        orders = [False, True]
    else:
        orders = [Mark.UP_FIRST in unpaired.first.marks]
    attempts = []
    for option in source.options:
        parts = [part for origin in option if (part := _for_experts(sent[origin], unpaired.first.experts))]
        if len(parts) < len(option):
            continue
        for is_up_first in orders:
            count = len(sent[option[0]].experts or ())
            param = ShardedParam(name, shards, parts, source.is_sure, is_up_first=is_up_first, sent_experts=count)
            for key in _keys(param):
                attempts.append(_with_result(param, param.compare(key)))
                if attempts[-1].outcome == Outcome.EQUAL:
                    return attempts[-1]
    return max(attempts, key=lambda param: param.outcome, default=unpaired)


def _keys(param: ShardedParam) -> list[str]:
    """Returns the sums to compare with. An engine may leave a weight unquantised that its scheme covers."""
    dtype = param.first.dtype
    if param.has_sums(restored_key(dtype)):
        return [restored_key(dtype), dtype]
    return [dtype]


def _with_result(param: ShardedParam, result: Comparison | None) -> ShardedParam:
    if result is None:
        return param
    if result.outcome == Outcome.EQUAL:
        param.outcome = Outcome.EQUAL
        return param
    ranks = [rank for rank, wrong in zip(param.shards, result.wrong, strict=True) if wrong.any()]
    if result.is_by_group:
        places = []
    else:
        places = np.flatnonzero(result.wrong.any(0)).tolist()
    return replace(param, outcome=result.outcome, wrong_ranks=ranks, wrong_places=places)


@functools.lru_cache(1 << 14)
def _rules(name: str, shape: tuple[int, int], is_up_first: bool) -> LayoutRules:
    name = plain(name)
    if _ON_FIRST_RANK.search(name):
        return LayoutRules(EmptyRanks.EXPECTED, True)
    if _VOCABULARY.search(name):
        return LayoutRules(EmptyRanks.EXPECTED if shape[0] <= _ALIGNMENT else EmptyRanks.NEVER, True)
    may_be_padding = _SPLIT.search(name) and "norm" not in name and min(shape) <= 2 * _ALIGNMENT
    return LayoutRules(EmptyRanks.POSSIBLE if may_be_padding else EmptyRanks.NEVER, False, is_up_first)


def _placements(shards: Shards, sent: tuple[int, ...] | None) -> Iterator[Shards]:
    """Packed experts that came without their module have no ids. Then each even way to deal them out is tried."""
    [first, *others] = {shard.experts for shard in shards.values()}
    if not first or not sent or others or first == sent or first != sent[: len(first)]:
        yield shards
        return
    count, left = divmod(len(sent), len(first))
    if not left and len(shards) % count == 0:
        runs = [sent[start : start + len(first)] for start in range(0, len(sent), len(first))]
        for neighbours in reversed(divisors(len(shards) // count)):
            ids = [runs[place // neighbours % count] for place in range(len(shards))]
            yield {rank: replace(shard, experts=run) for (rank, shard), run in zip(shards.items(), ids, strict=True)}
    if left or len(shards) % count or len(shards) > count:  # they are some of an engine's ranks
        yield shards


def _cohorts(shards: Shards, sent: tuple[int, ...] | None) -> list[Shards]:
    """Returns the ranks that hold the same experts.

    Those that were not sent, such as a fused shared one, come apart.
    """
    cohorts: dict[object, Shards] = defaultdict(dict)
    known = set(sent or ())
    for rank, shard in shards.items():
        pieces = [shard]
        if shard.experts and known and not known.issuperset(shard.experts):
            is_known = np.isin(shard.experts, sent or ())
            pieces = [shard.select(np.flatnonzero(side).tolist()) for side in (is_known, ~is_known) if side.any()]
        for piece in pieces:
            cohorts[piece.experts][rank] = piece
    return list(cohorts.values())


def _for_experts(part: Entry, experts: tuple[int, ...] | None) -> Entry | None:
    if part.experts == experts:
        return part
    places = {expert: place for place, expert in enumerate(part.experts or ())}
    if not experts or not places.keys() >= set(experts):
        return None
    return part.select([places[expert] for expert in experts])


@functools.cache
def _rounding(sent: str, held: str) -> str:
    """A 16-bit value stays as it is in a wider type, and a whole number in any type that holds it."""
    ours = getattr(torch, sent)
    if (theirs := getattr(torch, held, None)) is None:
        return held
    widens = ours.is_floating_point == theirs.is_floating_point and 1 < ours.itemsize < theirs.itemsize
    return sent if widens else held


def _with_experts_upright(side: Mapping[str, Entry]) -> dict[str, Entry]:
    """Some models keep their packed experts as [in, out]. If they are square, only `down_proj`'s partner shows it."""
    entries = dict(side)
    for name, down in side.items():
        partner = down.experts and name.replace("down_proj", "gate_up_proj")
        if not partner or partner not in side or Mark.GATE_FIRST in side[partner].marks:  # the last is known upright
            continue
        if side[partner].shape == (down.shape[1], 2 * down.shape[0]):
            entries[name] = _turned(down, down.shape[1:])
            entries[partner] = _turned(side[partner], (down.shape[0],) * 2)
    return entries


def _turned(entry: Entry, segments: tuple[int, ...]) -> Entry:
    def turn(by_dtype: Mapping[str, Sums]) -> dict[str, Sums]:
        return {dtype: sums.turned() for dtype, sums in by_dtype.items()}

    groups = turn(entry.expert_groups or {})
    return replace(entry, shape=entry.shape[::-1], sums=turn(entry.sums), expert_groups=groups, segments=segments)
