"""The guard's part in each weight sync: it checks the engines, has them repaired, and records what is left."""

import re
from collections.abc import Iterable, Sequence

from tim_plugin.data.findings import Finding, in_words
from tim_plugin.data.record import RecordWriter, Sync
from tim_plugin.data.run_info import RunInfo
from tim_plugin.failures import Failures
from tim_plugin.guard.incidents import IncidentLog
from tim_plugin.guard.repair import Held, Repairer, Repairs, Results
from tim_plugin.guard.weights.fingerprints import Fingerprint
from tim_plugin.guard.weights.replicas import ReplicaChecks
from tim_plugin.guard.weights.sync import Unchecked
from tim_plugin.guard.weights.wording import listed
from tim_plugin.log import Throttle, logger

# Enough for every kind of tensor in a layer.
_UNCHECKED = 24


class SyncGuard:
    """`findings` are those of the latest sync that failed, until a batch has been judged with them.

    Attributes:
        step: that of the latest batch.
        repaired: how many syncs were repaired in this step.
        doubts_prefix_cache: whether a batch has looked as if the engines kept their cache through a sync.
    """

    def __init__(self, info: RunInfo, incidents: IncidentLog, record: RecordWriter, failures: Failures) -> None:
        self.step = 0
        self.findings: list[Finding] = []
        self.repaired = 0
        self.doubts_prefix_cache = False
        self._incidents = incidents
        self._record = record
        self._failures = failures
        rounds_weights = bool(info.quantization) and not str(info.quantization).endswith("KV cache")
        self._engines = ReplicaChecks(rounds_weights)
        self._repairs = Repairs(failures)
        self._throttle = Throttle()
        self._verified: dict[str, float] = {}
        self._named_unchecked: set[str] = set()

    @property
    def verified_share(self) -> float | None:
        """Returns the verified share of the bytes, for the engine with the least. None if no sync has been watched."""
        return min(self._verified.values(), default=None)

    def expect(self, names: Iterable[str]) -> None:
        """These engines' weights are about to change, and are not verified until `check` has said so."""
        self._verified |= dict.fromkeys(names, 0.0)

    def check(self, sent: Fingerprint, held: Held, version: int | None, repairer: Repairer | None = None) -> None:
        """Compare each engine's ranks with what was sent. What no `repairer` mends is acted on with the next batch."""
        number = self.step if version is None else version
        results: Results = self._engines(sent, held, number)
        attempts = self._repairs.attempts_for(results) if repairer else 0
        if repairer and attempts:
            results = self._repair(repairer, sent, results, attempts, number)
        if repairer and (attempts or self.doubts_prefix_cache):
            with self._failures.contained("the prefix cache is not reset"):
                repairer.reset_prefix_cache()
        for name, result in results.items():
            self._verified[name] = result.verified
            self._name_unchecked(name, result.unchecked)
        self.report(_distinct(results), version, was_tried=bool(attempts))

    def report(self, findings: list[Finding], version: int | None, was_tried: bool = False) -> None:
        """Call this after each sync, whether or not it could be checked. Say if a repair `was_tried`."""
        step = self._next_step(version)
        verified = 0.0 if findings else self.verified_share or 0.0
        self._record.add(Sync(step, version, verified, [finding.cause for finding in findings]))
        for finding in findings:
            self._incidents.note(step, finding)
        if not findings:
            return
        self.findings = findings
        if self._throttle.is_due("sync"):
            outcome = ", and the repair failed" if was_tried else ""
            logger.warning("A weight sync did not land%s. %s", outcome, in_words(findings))

    def _next_step(self, version: int | None) -> int:
        """Returns the one that samples from this version."""
        return max(self.step, version or 0) + 1

    def _repair(self, repairer: Repairer, sent: Fingerprint, results: Results, attempts: int, version: int) -> Results:
        step = self._next_step(version)
        by_cause = {finding.cause: finding for finding in reversed(_distinct(results))}
        for finding in by_cause.values():
            self._incidents.begin_repair(step, finding)
        results = self._repairs.repair(
            repairer, sent, results, attempts, lambda sent, held: self._engines(sent, held, version)
        )
        # A sync that was lost and then garbled is not repaired, though its first cause has gone.
        left = {finding.cause for finding in _distinct(results)}
        mended = by_cause.keys() - left if left <= by_cause.keys() else set()
        for cause, finding in by_cause.items():
            if cause in mended:
                self._incidents.note_repaired(step, finding)
            else:
                self._incidents.note(step, finding)
        self.repaired += bool(mended)
        return results

    def _name_unchecked(self, engine: str, unchecked: Sequence[Unchecked]) -> None:
        """Names them whenever there is a new one among them."""
        if self._named_unchecked.issuperset(tensor.name for tensor in unchecked):
            return
        self._named_unchecked.update(tensor.name for tensor in unchecked)
        for reason in dict.fromkeys(tensor.reason for tensor in unchecked):
            alike = [tensor for tensor in unchecked if tensor.reason == reason]
            # The same tensor of every layer counts as one.
            names = list(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", tensor.name) for tensor in alike))
            share = sum(tensor.share for tensor in alike)
            message = "The guard has not verified %.3g%% of the bytes that %s holds (%s): %s."
            logger.info(message, 100 * share, engine, reason, listed(names, _UNCHECKED))


def _distinct(results: Results) -> list[Finding]:
    """One engine of many is example enough."""
    found: dict[str, Finding] = {}
    for result in results.values():
        for finding in result.findings:
            found.setdefault(finding.fix, finding)
    return list(found.values())
