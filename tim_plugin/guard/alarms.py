"""The guard: checks each sync and each batch, and warns or stops the run on what it finds."""

import re
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from tim_plugin.data.facts import Facts
from tim_plugin.data.findings import Finding, ranked
from tim_plugin.data.rollouts import Rollouts, Rows
from tim_plugin.doctor.hypotheses import DEFECTS
from tim_plugin.errors import BrokenJobError, TimError
from tim_plugin.failures import Failures
from tim_plugin.guard.batches import BatchCheck
from tim_plugin.guard.files import AnomalyFiles
from tim_plugin.guard.live import Diagnoser
from tim_plugin.guard.weights.fingerprints import Fingerprint
from tim_plugin.guard.weights.replicas import ReplicaChecks
from tim_plugin.guard.weights.sync import Unchecked
from tim_plugin.guard.weights.wording import listed
from tim_plugin.log import Throttle, logger

# A filter that discards more than this share of a batch's rows trains on a minority of them.
_DISCARDED = 0.5
# Enough for every kind of tensor in a layer.
_UNCHECKED = 24
# These are read off the log-probs, and no experiment adds to them.
_DEFECTS = [each.CAUSE for each in DEFECTS]


class Guard:
    """An anomaly ends the run if it `stops`. The batch that shows one is saved among `files`, if given."""

    def __init__(self, stops: bool, facts: Facts, files: AnomalyFiles | None) -> None:
        self.stops = stops
        self.seconds = 0.0
        self._facts = facts
        self._files = files
        self._failures = Failures("The guard")
        self._rounds_weights = bool(facts.quantization) and not str(facts.quantization).endswith("KV cache")
        self._batches, self._throttle = BatchCheck(facts), Throttle()
        self._engines = ReplicaChecks(self._rounds_weights)
        self._verified: dict[str, float] = {}
        self._named_unchecked: set[str] = set()
        self._sync_findings: list[Finding] = []
        self._examined: tuple[Rollouts, Rows, list[int]] | None = None
        self.diagnoser: Diagnoser | None = None
        self.step = self._anomalies = 0

    @property
    def sync_verified(self) -> float | None:
        """The share of the engines' weights that the latest sync verified: 0 after a fault, and None if unchecked."""
        if self._sync_findings:
            return 0.0
        return min(self._verified.values(), default=None)

    @contextmanager
    def checking(self, what: str) -> Iterator[None]:
        """Around the guard's own work, whose failure ends only a run that asked not to go unchecked."""
        started = time.perf_counter()
        try:
            with self._failures.contained(f"{what} is not checked", is_fatal=self.stops):
                yield
        finally:
            self.seconds += time.perf_counter() - started

    def check_batch(self, rollouts: Rollouts, trainer: Rows, rows: list[int]) -> None:
        """Once a step, with the old policy's log-probs of `rows`."""
        known = self.known_of_sync()
        verified, faults, self._sync_findings = self.sync_verified, self._sync_findings, []
        findings: list[Finding] = []
        with self.checking("this batch"):
            findings, examined = self._batches.examine(rollouts, trainer, rows, self.step, verified)
            self._examined = rollouts, trainer, examined
        patterns = [each for each in findings if each.cause not in _DEFECTS]
        if faults or patterns:
            self._diagnose((faults or patterns)[0].cause, rollouts, known)
        if faults:  # wrong weights explain whatever shape the gap has
            self._alarm(faults[0].cause, _describe(faults), sync_fault=asdict(faults[0]))
        elif findings:
            shown = self._tested(patterns) + [each for each in findings if each not in patterns]
            self._alarm(findings[0].cause, _describe(ranked(shown)), sync_verified=verified)

    def _diagnose(self, kind: str, rollouts: Rollouts, sync: Mapping[str, object]) -> None:
        # Under bypass, the trainer's log-probs come from an update, which has changed its weights by now.
        is_too_late = rollouts.old_log_probs is None
        if not self.diagnoser or not self.diagnoser.wants_anomaly(self.step, kind, is_too_late, self.stops):
            return
        try:
            self.diagnoser.diagnose(rollouts, self.step, **sync)
        except BrokenJobError as error:
            if not self.stops:
                raise
            logger.warning("%s", error)  # the run is about to end for the anomaly, which is the reason to give

    def known_of_sync(self) -> dict[str, object]:
        """Of the latest one, for a live diagnosis."""
        return {"sync_verified": self.sync_verified, "sync_fault": next(iter(self._sync_findings), None)}

    def _tested(self, patterns: list[Finding]) -> list[Finding]:
        """What a recent live diagnosis has shown outranks what the gap looks like."""
        live = self.diagnoser.recent(self.step) if self.diagnoser and patterns else None
        if not live or not live.causes:
            return patterns
        return [
            replace(each, evidence=f"By the live diagnosis of step {live.step}: {each.caption}.")
            for each in live.causes
        ]

    def check_sync(self, sent: Fingerprint, held: Mapping[str, Sequence[Fingerprint]], version: int | None) -> None:
        """Compare each engine's ranks with what was sent. A fault is told at once, and acted on with the next batch."""
        found: dict[str, Finding] = {}
        for name, result in self._engines(sent, held, version).items():
            self._verified[name] = result.verified
            self._name_unchecked(name, result.unchecked)
            for finding in result.findings:
                found.setdefault(finding.fix, finding)  # one engine of many is example enough
        self.report_sync(list(found.values()))

    def expect_sync(self, names: Iterable[str]) -> None:
        """These engines' weights are about to change, and are not verified until `check_sync` has said so."""
        self._verified |= dict.fromkeys(names, 0.0)

    def report_sync(self, findings: list[Finding]) -> None:
        if findings:
            self._sync_findings = findings
            if self._throttle.is_due("sync"):
                logger.warning("A weight sync did not land. %s", _describe(findings))

    def check_filter(self, name: str, dropped: float, offered: float) -> None:
        """A filter is about to discard `dropped` of the batch's `offered` rows."""
        if dropped > _DISCARDED * offered:
            if self.stops and self._examined:
                self._diagnose("filter", self._examined[0], self.known_of_sync())
            self._alarm(
                "filter",
                f"{name} discards {dropped / offered:.0%} of the batch's rows, which biases training and can hide a "
                "bug. The tim/ mismatch metrics are from before it. Find the cause with `tim doctor`, and then choose "
                "a threshold with `tim calibrate`.",
            )

    def end_step(self) -> dict[str, float]:
        report = {"anomalies": self._anomalies, "errors": self._failures.take_count(), "seconds": self.seconds}
        if self._verified:
            report["sync_verified_ratio"] = min(self._verified.values())
        self._anomalies = 0
        self.seconds = 0.0
        self._examined = None
        return {f"tim/guard/{name}": float(value) for name, value in report.items()}

    def _name_unchecked(self, engine: str, unchecked: Sequence[Unchecked]) -> None:
        """Whenever there is a new one among them."""
        if self._named_unchecked.issuperset(each.name for each in unchecked):
            return
        self._named_unchecked.update(each.name for each in unchecked)
        for reason in dict.fromkeys(each.reason for each in unchecked):
            ours = [each for each in unchecked if each.reason == reason]
            # The same tensor of every layer counts as one.
            names = list(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", each.name) for each in ours))
            message = "The guard has not verified %.3g%% of the bytes that %s holds (%s): %s."
            logger.info(message, 100 * sum(each.share for each in ours), engine, reason, listed(names, _UNCHECKED))

    def _alarm(self, kind: str, message: str, **facts: object) -> None:
        self._anomalies += 1
        if not self._throttle.is_due(kind) and not self.stops:
            return
        message = f"Step {self.step}: the guard found an anomaly. {message} {self._save(facts)}".rstrip()
        if self.stops:
            raise TimError(f"{message}\nTo train on regardless, set ++tim.guard=warn")
        logger.warning(message)

    def _save(self, facts: Mapping[str, Any]) -> str:
        examined, self._examined = self._examined, None
        if not examined or not self._files:
            return ""
        live = self.diagnoser.recent(self.step) if self.diagnoser else None
        extras = {row: {"diagnosis": asdict(live)} for row in examined[2][:1]} if live else None
        try:
            path = self._files.save("anomaly", self.step, *examined, extras, vars(self._facts) | dict(facts))
        except (TimError, OSError) as error:
            return f"No capture was saved: {error}."
        return f"To look closer: tim doctor {shlex.quote(str(path))}"


def _describe(findings: Sequence[Finding]) -> str:
    return " ".join(f"Likely cause: {each.cause}. {each.evidence} Fix: {each.fix}" for each in findings)
