"""Pairs each tensor that an engine holds, over its ranks, with what was sent for it."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from tim_plugin.guard.weights.entries import Entry
from tim_plugin.guard.weights.fingerprints import Fingerprint
from tim_plugin.guard.weights.layouts import Comparison, Matrix, Outcome, compare
from tim_plugin.guard.weights.modules import ROTARY
from tim_plugin.guard.weights.names import Source, match, plain
from tim_plugin.guard.weights.pools import by_pools
from tim_plugin.guard.weights.sums import Sums

# Engines pad a vocabulary with zeros, and keep the bias of experts that are split by columns on the first rank only.
_PADDED = re.compile(r"embed|head\.|\bwte\.|\bexperts\.down_proj\.bias")


@dataclass
class Holding:
    """A tensor, or those of a layer's experts that the same ranks hold."""

    name: str
    shards: dict[int, Entry]
    # What was sent for it, in order, and whether the names leave no doubt of that.
    parts: list[Entry] = field(default_factory=list)
    is_sure: bool = False
    outcome: Outcome = Outcome.UNKNOWN
    # The ranks, and the places among its experts, at which it is known not to be as sent.
    wrong_ranks: list[int] = field(default_factory=list)
    wrong_places: list[int] = field(default_factory=list)

    @property
    def first(self) -> Entry:
        return next(iter(self.shards.values()))

    @functools.cached_property
    def bytes(self) -> int:
        """An empty tensor stands for one that the engine keeps out of sight."""
        return sum(shard.bytes for shard in self.shards.values()) or sum(part.bytes for part in self.parts)

    def compare(self, parts: Sequence[Entry], dtype: str | None = None) -> Comparison | None:
        """With `parts` rounded to `dtype`, by default the engine's. None if their fingerprint lacks that rounding."""
        rounded = [(part, _rounding(part.dtype, dtype or self.first.dtype)) for part in parts]
        if not all(rounding in part.sums for part, rounding in rounded) or not self.first.size:
            return None
        sent = [Matrix(part.shape, part.sums[rounding], part.segments) for part, rounding in rounded]
        held = [Matrix(shard.shape, shard.sums[shard.dtype], shard.segments) for shard in self.shards.values()]
        is_padded = len(sent) == len(held) == 1 or bool(_PADDED.search(plain(self.name)))
        result = compare(sent, held, is_padded)
        pools = [part.pools[rounding] for part, rounding in rounded if part.pools]
        if result.outcome == Outcome.EQUAL or len(pools) < len(parts):
            return result
        return by_pools(result, sent, pools, held, is_padded)


def holdings(sent: Mapping[str, Entry], ranks: Sequence[Fingerprint]) -> list[Holding]:
    by_name: dict[str, dict[int, Entry]] = defaultdict(dict)
    for rank, each in enumerate(ranks):
        for name, entry in each.entries.items():
            by_name[name][rank] = entry
    sent = _with_experts_upright(sent)
    sources = match(tuple(name for name in sent if not ROTARY.search(name)), tuple(by_name))
    found = [each for name, shards in by_name.items() for each in _judged(name, shards, sources.get(name), sent)]
    # Memory with several names is compared under each name that was sent, or else stands under its first.
    sure = {each.first.same_as or each.name for each in found if each.is_sure}
    return [each for each in found if each.is_sure or not (each.first.same_as or each.name in sure)]


def _judged(name: str, shards: dict[int, Entry], source: Source | None, sent: Mapping[str, Entry]) -> Iterator[Holding]:
    if source is None:
        yield Holding(name, shards)
        return
    for cohort in _cohorts(shards, sent[source.options[0][0]].experts):
        holding, best = Holding(name, cohort), None
        for option in source.options:
            parts = [_for_experts(sent[each], holding.first.experts) for each in option]
            if all(parts):
                ours = [part for part in parts if part]
                result = holding.compare(ours)
                if not holding.parts or (result and result.outcome > holding.outcome):
                    holding.parts, holding.is_sure, best = ours, source.is_sure, result
                    holding.outcome = result.outcome if result else Outcome.UNKNOWN
        if best:
            holding.wrong_ranks = [rank for rank, wrong in zip(cohort, best.wrong, strict=True) if wrong.any()]
            holding.wrong_places = [] if best.is_by_pool else np.flatnonzero(best.wrong.any(0)).tolist()
        yield holding


def _cohorts(shards: dict[int, Entry], sent: tuple[int, ...] | None) -> list[dict[int, Entry]]:
    """The ranks that hold the same experts. Those that were not sent, such as a fused shared one, come apart."""
    [first, *others] = {shard.experts for shard in shards.values()}
    if first and sent and not others and first == sent[: len(first)] and len(first) * len(shards) == len(sent):
        # Packed experts that came without their module, and so without their ids.
        runs = [sent[start : start + len(first)] for start in range(0, len(sent), len(first))]
        shards = {rank: replace(shard, experts=run) for (rank, shard), run in zip(shards.items(), runs, strict=True)}
    cohorts: dict[object, dict[int, Entry]] = defaultdict(dict)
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
    return part.select([places[each] for each in experts]) if experts and places.keys() >= set(experts) else None


@functools.cache
def _rounding(sent: str, held: str) -> str:
    """A 16-bit value stays as it is in a wider type, and a whole number in any type that holds it."""
    ours, theirs = getattr(torch, sent), getattr(torch, held)
    widens = ours.is_floating_point == theirs.is_floating_point and 1 < ours.itemsize < theirs.itemsize
    return sent if widens else held


def _with_experts_upright(sent: Mapping[str, Entry]) -> dict[str, Entry]:
    """Some models keep their packed experts as [in, out]. If they are square, only `down_proj`'s partner shows it."""
    entries = dict(sent)
    for name, down in sent.items():
        partner = name.replace("down_proj", "gate_up_proj")
        if down.experts and partner in sent and sent[partner].shape == (down.shape[1], 2 * down.shape[0]):
            for each in (name, partner):
                shape, sums, pools = sent[each].shape, _turned(sent[each].sums), _turned(sent[each].pools or {})
                entries[each] = replace(sent[each], shape=shape[::-1], sums=sums, pools=pools, segments=shape[1:])
    return entries


def _turned(by_dtype: dict[str, Sums]) -> dict[str, Sums]:
    return {dtype: sums.turned() for dtype, sums in by_dtype.items()}
