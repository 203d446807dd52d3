"""The guard: checks each sync and each batch, and warns or stops the run on what it finds."""

import re
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace

from tim_plugin.data.findings import UNKNOWN, Finding, Incident
from tim_plugin.data.record import RecordWriter, Sync
from tim_plugin.data.rollouts import Rollouts, Rows
from tim_plugin.data.run_info import RunInfo
from tim_plugin.doctor.causes import all_causes
from tim_plugin.doctor.judge import Evidence, judge
from tim_plugin.doctor.trend import StepKL, Trend
from tim_plugin.errors import BrokenJobError, TimError
from tim_plugin.failures import Failures
from tim_plugin.guard.batches import Examined, RecentBatches, examine
from tim_plugin.guard.files import AnomalyFiles
from tim_plugin.guard.incidents import IncidentLog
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


class Guard:
    """A fault ends the run if it `stops`. The batch that shows one is saved among `files`, if given."""

    def __init__(self, stops: bool, info: RunInfo, files: AnomalyFiles | None, record: RecordWriter) -> None:
        self.stops = stops
        self.info = info
        self.seconds = 0.0
        self.step = 0
        self.diagnoser: Diagnoser | None = None
        self._files = files
        self._record = record
        self._failures = Failures("The guard")
        self._throttle = Throttle()
        rounds_weights = bool(info.quantization) and not str(info.quantization).endswith("KV cache")
        self._engines = ReplicaChecks(rounds_weights)
        self._verified: dict[str, float] = {}
        self._named_unchecked: set[str] = set()
        self._sync_findings: list[Finding] = []
        self._examined: Examined | None = None
        self._recent = RecentBatches()
        self._incidents = IncidentLog(record)
        self._trend = Trend()
        self._anomalies = 0

    def resume(self, steps: Mapping[int, Mapping[str, float]]) -> None:
        """Take the baseline from what earlier launches recorded."""
        levels = ((step, StepKL.from_record(values)) for step, values in sorted(steps.items()))
        self._trend = Trend((step, level) for step, level in levels if level)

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
        sync = self.known_of_sync()
        facts = self.capture_facts()
        findings = self._sync_findings
        self._sync_findings = []
        evidence = Evidence(self.info, incidents=[Incident(fault, self.step, self.step) for fault in findings])
        with self.checking("this batch"):
            if rows:
                self._examined = examined = examine(rollouts, trainer, rows, self.step, self.info, **sync)
                if examined.level:
                    self._trend.add(self.step, examined.level)
                    self._record.add_step(self.step, examined.level.for_record())
                evidence = replace(evidence, stats=examined.stats, rises=self._trend.current)
                findings = _alarming(judge(evidence))
                if not findings:
                    self._recent.hold(self.step, examined, facts)
        if not findings:
            return
        is_fault = any(finding.severity == "fault" for finding in findings)
        # A defect is read off the log-probs, and no experiment adds to it.
        if open_to_test := [finding for finding in findings if not _is_defect(finding)]:
            for finding in findings if is_fault and self.stops else ():  # the diagnosis may end the job
                self._incidents.note(self.step, finding)
            self._diagnose(open_to_test[0].cause, rollouts, sync, is_fault)
            live = self.diagnoser.recent(self.step) if self.diagnoser else None
            if live and live.findings:
                with self.checking("the live diagnosis"):
                    findings = _alarming(judge(replace(evidence, live=live))) or findings
        incidents = [self._incidents.note(self.step, finding) for finding in findings]
        self._alarm(incidents[0], _describe(findings), is_fault, facts)

    def _diagnose(self, kind: str, rollouts: Rollouts, sync: Mapping[str, object], is_fault: bool = True) -> None:
        # Under bypass, the trainer's log-probs come from an update, which has changed its weights by now.
        is_too_late = rollouts.old_log_probs is None
        ends_run = self.stops and is_fault
        if not self.diagnoser or not self.diagnoser.wants_anomaly(self.step, kind, is_too_late, ends_run):
            return
        try:
            self.diagnoser.diagnose(rollouts, self.step, **sync)
        except BrokenJobError as error:
            if not ends_run:
                raise
            logger.warning("%s", error)  # the run is about to end for the anomaly, which is the reason to give

    def known_of_sync(self) -> dict[str, object]:
        """Of the latest one, for a live diagnosis."""
        return {"sync_verified": self.sync_verified, "sync_fault": next(iter(self._sync_findings), None)}

    def capture_facts(self) -> dict[str, object]:
        """What each row of a capture of this step records."""
        fault = next(iter(self._sync_findings), None)
        return vars(self.info) | {"sync_verified": self.sync_verified, "sync_fault": fault and asdict(fault)}

    def check_sync(self, sent: Fingerprint, held: Mapping[str, Sequence[Fingerprint]], version: int | None) -> None:
        """Compare each engine's ranks with what was sent. A fault is told at once, and acted on with the next batch."""
        found: dict[str, Finding] = {}
        for name, result in self._engines(sent, held, version).items():
            self._verified[name] = result.verified
            self._name_unchecked(name, result.unchecked)
            for finding in result.findings:
                found.setdefault(finding.fix, finding)  # one engine of many is example enough
        self.report_sync(list(found.values()), version)

    def expect_sync(self, names: Iterable[str]) -> None:
        """These engines' weights are about to change, and are not verified until `check_sync` has said so."""
        self._verified |= dict.fromkeys(names, 0.0)

    def report_sync(self, findings: list[Finding], version: int | None) -> None:
        """After each sync, whether or not it could be checked."""
        step = max(self.step, version or 0) + 1
        verified = 0.0 if findings else min(self._verified.values(), default=0.0)
        self._record.add(Sync(step, version, verified, [finding.cause for finding in findings]))
        for finding in findings:
            self._incidents.note(step, finding)
        if findings:
            self._sync_findings = findings
            if self._throttle.is_due("sync"):
                logger.warning("A weight sync did not land. %s", _describe(findings))

    def check_filter(self, name: str, dropped: float, offered: float) -> None:
        """A filter is about to discard `dropped` of the batch's `offered` rows."""
        if dropped <= _DISCARDED * offered:
            return
        evidence = (
            f"{name} discards {dropped / offered:.0%} of the batch's rows, which biases training and can hide a bug. "
            "The tim/ mismatch metrics are from before it."
        )
        fix = "Find the cause with `tim doctor`, and then choose a threshold with `tim calibrate`."
        incident = self._incidents.note(self.step, Finding(UNKNOWN, "unknown", 1, evidence, fix), "filter")
        if self.stops and self._examined:
            self._diagnose("filter", self._examined.rollouts, self.known_of_sync())
        self._alarm(incident, f"{evidence} {fix}", True, self.capture_facts(), "filter")

    def end_step(self) -> dict[str, float]:
        self._incidents.end_step(self.step)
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

    def _alarm(
        self, incident: Incident, message: str, is_fault: bool, facts: Mapping[str, object], kind: str | None = None
    ) -> None:
        self._anomalies += 1
        ends_run = self.stops and is_fault
        if not self._throttle.is_due(kind or f"{incident.finding.cause} {is_fault}") and not ends_run:
            return
        message = f"Step {self.step}: the guard found an anomaly. {message} {self._save(incident, facts)}".rstrip()
        if ends_run:
            self._record.wait()
            raise TimError(f"{message}\nTo train on regardless, set ++tim.guard=warn")
        logger.warning(message)

    def _save(self, incident: Incident, facts: Mapping[str, object]) -> str:
        examined = self._examined
        self._examined = None
        if not examined or not self._files:
            return ""
        live = self.diagnoser.recent(self.step) if self.diagnoser else None
        extras = {examined.rows[0]: {"incident": asdict(incident), "diagnosis": live and asdict(live)}}
        try:
            path = self._files.save(
                "anomaly", self.step, examined.rollouts, examined.trainer, examined.rows, extras, facts
            )
        except (TimError, OSError) as error:
            return f"No capture was saved: {error}."
        with suppress(TimError, OSError):  # these are the first to go without room
            for step, held, own_facts in self._recent.take():
                self._files.save("before", step, held, held.old_log_probs, held.real_rows, None, own_facts)
        return f"To look closer: tim doctor {shlex.quote(str(path))}"


def _alarming(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity != "gap"]


def _is_defect(finding: Finding) -> bool:
    return finding.is_named and all_causes()[finding.cause].defect is not None


def _describe(findings: Sequence[Finding]) -> str:
    parts = []
    for finding in findings:
        heading = f"Likely cause: {finding.cause}." if finding.is_named else "The cause is unknown."
        parts.append(f"{heading} {finding.evidence} {'Fix' if finding.is_named else 'Try next'}: {finding.fix}")
    return " ".join(parts)
