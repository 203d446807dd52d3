"""Compares what a weight sync sent with what an engine then holds."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tim_plugin.data.findings import Finding
from tim_plugin.errors import TimError
from tim_plugin.guard.weights.entries import Entry
from tim_plugin.guard.weights.fingerprints import Fingerprint
from tim_plugin.guard.weights.history import History, Stale
from tim_plugin.guard.weights.holdings import Holding, holdings
from tim_plugin.guard.weights.layouts import Outcome
from tim_plugin.guard.weights.names import ADAPTER, plain
from tim_plugin.guard.weights.wording import Fault, Kind, describe

# Rounding can swallow an update. Tensors that cannot be compared by value are stale once this many of their elements
# should have changed, going by at least so many sampled values.
_VISIBLE_ELEMENTS, _MOVED_SAMPLES = 64, 4
# What a trainer may well leave out: towers and drafts that it does not train, and what quantisation adds.
_OPTIONAL = re.compile(r"visual|vision|audio|multi_?modal|mtp|draft|scale|zero|g_idx|_shape$|_offset$")


class Unchecked(NamedTuple):
    name: str
    # Of the bytes that the engine holds.
    share: float
    reason: str


@dataclass(frozen=True)
class SyncResult:
    # Empty when nothing is wrong.
    findings: list[Finding]
    # The share of the bytes of the engine's weights that this sync proved.
    verified: float
    # What was neither proved nor found wrong, largest first.
    unchecked: list[Unchecked]


class SyncCheck:
    """One engine over the syncs of a run. Say `quantized` if it rounds weights without changing their dtype."""

    def __init__(self, name: str = "the engine", quantized: bool = False) -> None:
        self._name, self._quantized, self._syncs = name, quantized, 0
        self._history = History()
        self._base: dict[str, Entry] = {}
        self._proved: set[str] = set()
        self._buffers: dict[object, bytes] = {}

    def __call__(
        self, sent: Fingerprint, held: Fingerprint | Sequence[Fingerprint], version: int | None = None
    ) -> SyncResult:
        """`held` has a fingerprint for each rank, in order. Syncs are numbered from 0 unless given a `version`."""
        ranks = [held] if isinstance(held, Fingerprint) else list(held)
        if not ranks or not all(isinstance(each, Fingerprint) for each in (sent, *ranks)):
            raise TimError("SyncCheck takes a fingerprint of what was sent, and a list with one for each of the ranks")
        version, self._syncs = self._syncs if version is None else version, self._syncs + 1
        # Beside an adapter, the base weights are sent once at most.
        has_adapter = any(map(_is_adapter, sent.entries))
        entries = self._base | sent.entries if has_adapter else sent.entries
        self._base = {name: entry for name, entry in entries.items() if not _is_adapter(name)}

        everything = holdings(entries, ranks)
        weights = [each for each in everything if each.parts or not each.first.is_buffer]
        faults = self._judge(weights, version, has_adapter) + self._changed_buffers(everything)
        if has_adapter and not any(_is_adapter(each.name) for each in weights):
            faults.append(Fault(Kind.NO_ADAPTER))
        elif not any(each.parts for each in weights) and not has_adapter:
            faults = [Fault(Kind.NO_MATCH)]

        memory = {(each.first.same_as or each.name, each.first.experts): each for each in reversed(weights)}
        total = max(sum(each.bytes for each in memory.values()), 1)
        faulty = {fault.holding.first.same_as or fault.holding.name for fault in faults if fault.holding}
        sound = [each for (name, _), each in memory.items() if name not in faulty]
        unchecked: Counter[tuple[str, str]] = Counter()
        for each in sound:
            if each.outcome != Outcome.EQUAL and each.bytes:
                unchecked[each.name, self._why_unchecked(each)] += each.bytes
        return SyncResult(
            describe(faults, f"After the sync of version {version}, {self._name}", entries, len(ranks), total),
            sum(each.bytes for each in sound if each.outcome == Outcome.EQUAL) / total,
            [Unchecked(name, size / total, reason) for (name, reason), size in unchecked.most_common()],
        )

    @property
    def name(self) -> str:
        return self._name

    def fork(self, name: str) -> "SyncCheck":
        """For another engine, which has held the same as this one so far."""
        other = SyncCheck(name, self._quantized)
        other._syncs, other._history, other._base = self._syncs, self._history.copy(), self._base
        other._proved, other._buffers = set(self._proved), dict(self._buffers)
        return other

    def _judge(self, weights: list[Holding], version: int, has_adapter: bool) -> list[Fault]:
        faults, still = [], []
        for each in weights:
            if not each.parts:
                if not has_adapter and self._has_to_be_sent(each):
                    faults.append(Fault(Kind.UNSENT, each, list(each.shards)))
                continue
            stale = self._history.note(each, version)
            if each.outcome == Outcome.EQUAL:
                # Constants fit any layout.
                if each.name not in self._proved and any(part.sample.min() < part.sample.max() for part in each.parts):
                    self._proved.add(each.name)
            elif each.name in self._proved or (each.outcome == Outcome.DIFFERS and self._has_to_be_equal(each)):
                wrong = each.wrong_ranks or list(each.shards)
                stale = [one for one in stale if one.rank in wrong]
                faults.append(_stale(Kind.STALE, each, stale) if stale else Fault(Kind.WRONG, each, wrong))
            elif stale and each.outcome != Outcome.REORDERED:
                still.append((each, stale))
        worst = [max(stale, key=lambda one: one.visible) for _, stale in still]
        if sum(one.visible for one in worst) >= _VISIBLE_ELEMENTS and sum(one.moved for one in worst) >= _MOVED_SAMPLES:
            faults += [_stale(Kind.FROZEN, each, stale) for each, stale in still if any(one.moved for one in stale)]
        return faults

    def _has_to_be_sent(self, holding: Holding) -> bool:
        """Engines make up some tensors of zeros, and may put a shared expert after the routed ones."""
        first = holding.first
        is_extra = first.experts is not None and len(first.experts) == 1 and first.experts != (0,)
        is_needed = first.size > 1 and first.sums[first.dtype].total.any() and not _OPTIONAL.search(holding.name)
        return not is_extra and (holding.name in self._proved or bool(is_needed))

    def _has_to_be_equal(self, holding: Holding) -> bool:
        return holding.is_sure and not self._is_quantized(holding) and not _is_adapter(holding.name)

    def _is_quantized(self, holding: Holding) -> bool:
        dtype = getattr(torch, holding.first.dtype)
        is_matrix = holding.first.shape[1] > 1
        return is_matrix and (self._quantized or dtype.itemsize == 1 or not dtype.is_floating_point)

    def _why_unchecked(self, holding: Holding) -> str:
        if not holding.parts:
            return "not sent"
        if holding.outcome == Outcome.REORDERED:
            return "the right values, in an order that the check does not know"
        return "quantised" if self._is_quantized(holding) else "transformed by the engine"

    def _changed_buffers(self, everything: list[Holding]) -> list[Fault]:
        """Those that are not sent have to stay as they were, unless their module may compute them from its weights."""
        loaded = {each.name.rpartition(".")[0] for each in everything if each.parts}
        changed = defaultdict(list)
        for index, each in enumerate(everything):
            if each.first.is_buffer and not each.parts and each.name.rpartition(".")[0] not in loaded:
                for rank, shard in each.shards.items():
                    total = shard.sums[shard.dtype].total.tobytes()
                    if self._buffers.setdefault((each.name, rank, shard.shape, shard.dtype), total) != total:
                        changed[index].append(rank)
        return [Fault(Kind.BUFFER, everything[index], ranks) for index, ranks in changed.items()]


def _stale(kind: Kind, holding: Holding, stale: list[Stale]) -> Fault:
    return Fault(kind, holding, [one.rank for one in stale], stale[0].version)


def _is_adapter(name: str) -> bool:
    return plain(name).startswith(ADAPTER)
