"""Compares what a weight sync sent with what an engine then computes with."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tim_plugin.data.findings import Finding
from tim_plugin.errors import TimError
from tim_plugin.guard.weights.derived import Derived, DerivedCheck
from tim_plugin.guard.weights.entries import Entry, Mark, Role
from tim_plugin.guard.weights.faults import Fault, Kind, Reason
from tim_plugin.guard.weights.fingerprints import Fingerprint
from tim_plugin.guard.weights.layouts import Outcome
from tim_plugin.guard.weights.names import TOWER, is_adapter
from tim_plugin.guard.weights.received import ReceivedCheck
from tim_plugin.guard.weights.scales import invalid_scales
from tim_plugin.guard.weights.sharded import ShardedParam, pair_up
from tim_plugin.guard.weights.wording import describe


class Unchecked(NamedTuple):
    name: str
    # Of the bytes that the engine computes with.
    share: float
    reason: Reason


@dataclass(frozen=True)
class SyncResult:
    # Empty when nothing is wrong. There is one for each kind of fault.
    findings: list[Finding]
    # The share of the bytes that the engine computes with that this sync proved.
    verified: float
    # What was neither proved nor found wrong, largest first.
    unchecked: list[Unchecked]
    # What the findings say, tensor by tensor.
    faults: list[Fault] = field(default_factory=list)


class SyncCheck:
    """One engine over the syncs of a run. Say `quantized` if it rounds weights without changing their dtype."""

    def __init__(self, name: str = "the engine", quantized: bool = False) -> None:
        self._name = name
        self._syncs = 0
        self._base: dict[str, Entry] = {}
        self._received = ReceivedCheck(quantized)
        self._derived = DerivedCheck()

    def __call__(
        self, sent: Fingerprint, held: Fingerprint | Sequence[Fingerprint], version: int | None = None
    ) -> SyncResult:
        """`held` has a fingerprint for each rank, in order. Syncs are numbered from 0 unless given a `version`."""
        ranks = [held] if isinstance(held, Fingerprint) else list(held)
        if not ranks or not all(isinstance(side, Fingerprint) for side in (sent, *ranks)):
            raise TimError("SyncCheck takes a fingerprint of what was sent, and a list with one for each of the ranks")
        if version is None:
            version = self._syncs
        self._syncs += 1
        subject = f"After the sync of version {version}, {self._name}"
        if not sent.entries:
            faults = [Fault(Kind.NOTHING_SENT)]
            return SyncResult(describe(faults, [], subject, {}, len(ranks), 1), 0.0, [], faults)
        # Beside an adapter, the base weights are sent once at most.
        has_adapter = any(map(is_adapter, sent.entries))
        entries = self._base | sent.entries if has_adapter else sent.entries
        self._base = {name: entry for name, entry in entries.items() if not is_adapter(name)}

        params = pair_up(entries, ranks)
        placed = [param for param in params if Mark.BALANCED not in param.first.marks]
        weights = [param for param in placed if self._is_weight(param)]
        others = [param for param in placed if not self._is_weight(param)]
        faults = self._judge_weights(weights, version, has_adapter)
        derived = self._derived(others, weights, ranks, version)
        derived += [Derived(param, reason=Reason.BALANCED) for param in params if Mark.BALANCED in param.first.marks]
        faults += [tensor.fault for tensor in derived if tensor.fault]
        faults += _moved([*weights, *(tensor.param for tensor in derived if tensor.is_live)])

        shares = self._count_bytes(weights, derived, faults)
        total = max(shares.total, 1)
        return SyncResult(
            describe(faults, params, subject, entries, len(ranks), total),
            shares.verified / total,
            [Unchecked(name, size / total, reason) for (name, reason), size in shares.unchecked.most_common()],
            faults,
        )

    @property
    def name(self) -> str:
        return self._name

    def fork(self, name: str) -> "SyncCheck":
        """Returns a copy for another engine, which has held the same as this one so far."""
        other = SyncCheck(name)
        other._syncs = self._syncs
        other._base = self._base
        other._received = self._received.copy()
        other._derived = self._derived.copy()
        return other

    def _is_weight(self, param: ShardedParam) -> bool:
        """A buffer or an attribute counts as one if it is sent."""
        if param.first.role == Role.PARAMETER or param.is_sure:
            return True
        if param.first.role == Role.ATTRIBUTE or param.first.sources or not param.parts:
            return False
        return param.outcome == Outcome.EQUAL or param.name in self._received.proved

    def _judge_weights(self, weights: list[ShardedParam], version: int, has_adapter: bool) -> list[Fault]:
        faults = self._received(weights, version, has_adapter)
        named = {fault.name for fault in faults}
        faults += [fault for fault in invalid_scales(weights) if fault.name not in named]
        if has_adapter and not any(is_adapter(param.name) for param in weights):
            return [*faults, Fault(Kind.NO_ADAPTER)]
        if not has_adapter and not any(param.parts for param in weights):
            return [Fault(Kind.NO_MATCH)]
        return faults

    def _count_bytes(self, weights: list[ShardedParam], derived: list[Derived], faults: list[Fault]) -> "_Bytes":
        reasons = [None if param.outcome == Outcome.EQUAL else self._received.why_unchecked(param) for param in weights]
        judged = [*zip(weights, reasons, strict=True), *((tensor.param, tensor.reason) for tensor in derived)]
        named = {fault.name for fault in faults}
        faulty = {param.memory for param, _ in judged if param.name in named}
        counted = _Bytes()
        by_memory = {(param.memory, param.first.experts): (param, reason) for param, reason in reversed(judged)}
        for param, reason in by_memory.values():
            counted.total += param.bytes
            if param.memory in faulty or not param.bytes:
                continue
            if reason:
                counted.unchecked[param.name, reason] += param.bytes
            else:
                counted.verified += param.bytes
        for name, size in _unread_experts(weights):
            counted.total += size
            counted.unchecked[name, Reason.UNREAD] += size
        return counted


@dataclass
class _Bytes:
    total: int = 0
    verified: int = 0
    unchecked: Counter[tuple[str, Reason]] = field(default_factory=Counter)


def _moved(params: Sequence[ShardedParam]) -> list[Fault]:
    """Engines run their towers outside the graphs."""
    ranks: dict[str, set[int]] = defaultdict(set)
    for param in params:
        if (moved := param.ranks_marked(Mark.CAPTURED)) and not TOWER.search(param.name):
            ranks[param.name].update(moved)
    return [Fault(Kind.MOVED, name, tuple(sorted(moved))) for name, moved in ranks.items()]


def _unread_experts(weights: Sequence[ShardedParam]) -> Iterator[tuple[str, int]]:
    """Yields the bytes of the experts that were sent and that none of the ranks has, as when some ranks were not
    read.
    """
    by_name = defaultdict(list)
    for param in weights:
        if param.sent_experts:
            by_name[param.name].append(param)
    for name, params in by_name.items():
        held = len({expert for param in params for expert in param.first.experts or ()})
        if 0 < held < params[0].sent_experts:
            yield name, sum(param.bytes for param in params) * (params[0].sent_experts - held) // held
