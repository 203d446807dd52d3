"""Decides how a sync that did not land is repaired, and how often. The framework does the work."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from tim_plugin.failures import Failures
from tim_plugin.guard.weights.faults import Fault, Kind
from tim_plugin.guard.weights.fingerprints import Fingerprint
from tim_plugin.guard.weights.names import is_adapter
from tim_plugin.guard.weights.refresh import Joins
from tim_plugin.guard.weights.sync import SyncResult
from tim_plugin.log import Throttle

# For each engine, by name: the fingerprint of each of its ranks, and the result of its check.
Held = Mapping[str, Sequence[Fingerprint]]
Results = Mapping[str, SyncResult]

# What another sync can put right. It would only repeat a moved weight, a lost table or a stale copy.
_RESENT = frozenset(
    {Kind.NOTHING_SENT, Kind.NO_ADAPTER, Kind.STALE, Kind.FROZEN, Kind.UNSENT, Kind.WRONG, Kind.INVALID_SCALE}
)
# A new fault gets this many syncs, since what lost the first may lose the next too. One that has outlasted them gets 1.
_ATTEMPTS = 3


class Repairer(Protocol):
    """One sync of a framework, whose engines sample nothing until the guard has done with it."""

    def resend(self, with_base: bool) -> tuple[Fingerprint, Held]:
        """Sync again, and read both sides. `with_base` asks for all weights, where a sync has an adapter or a delta."""

    def refresh_copies(self, joins: Joins) -> Held:
        """Have the engines derive their copies again, now and after every later sync, and read them."""

    def reset_prefix_cache(self) -> None:
        """Resets it on every engine."""


class Repairs:
    """A fault that a repair leaves as it was is repaired again at its 2nd, 4th, 8th occurrence, and so on."""

    def __init__(self, failures: Failures) -> None:
        self._failures = failures
        self._throttle = Throttle()

    def attempts_for(self, results: Results) -> int:
        """Call it once for each sync. 0 if no repair applies, or none is due."""
        faults = _faults(results)
        if not any(fault.kind in _RESENT or fault.kind is Kind.STALE_COPY for fault in faults):
            return 0
        signature = _signature(faults)
        if not self._throttle.is_due(signature):
            return 0
        return _ATTEMPTS if self._throttle.count(signature) == 1 else 1

    def repair(
        self,
        repairer: Repairer,
        sent: Fingerprint,
        results: Results,
        attempts: int,
        check: Callable[[Fingerprint, Held], Results],
    ) -> Results:
        """Returns what the last `check` found. An attempt that cannot be checked counts as failed."""
        found = _faults(results)
        for _ in range(attempts):
            if not (lost := [fault for fault in _faults(results) if fault.kind in _RESENT]):
                break
            with self._failures.contained("a sync is not repaired"):
                sent, held = repairer.resend(any(fault.name and not is_adapter(fault.name) for fault in lost))
                results = check(sent, held)
        if any(fault.kind is Kind.STALE_COPY for fault in _faults(results)):
            joins = {fault.name: fault.sources for fault in _faults(results) if fault.name and fault.is_joined}
            with self._failures.contained("a derived copy is not refreshed"):
                results = check(sent, repairer.refresh_copies(joins))
        if _signature(_faults(results)) != _signature(found):
            self._throttle.forget(_signature(found))
        return results


def _faults(results: Results) -> list[Fault]:
    """Replicas that hold the same share one result."""
    distinct = {id(result): result for result in results.values()}
    return [fault for result in distinct.values() for fault in result.faults]


def _signature(faults: Sequence[Fault]) -> str:
    """The signature is coarse, so that a false alarm keeps its signature, and a lost sync beside it has another."""
    kinds = sorted({fault.kind.name for fault in faults})
    tensors = {fault.name for fault in faults}
    return f"{kinds} {len(tensors).bit_length()}"
