"""The guard: judges each batch, with what it knows of the sync before it, and warns or stops the run."""

import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace

from tim_plugin.data.findings import UNKNOWN, Finding, Incident, in_words
from tim_plugin.data.record import Record, RecordWriter
from tim_plugin.data.rollouts import Rollouts, Rows
from tim_plugin.data.run_info import RunInfo
from tim_plugin.doctor.causes import all_causes, stale_prefix_cache
from tim_plugin.doctor.judge import Evidence, judge
from tim_plugin.doctor.trend import StepKL, Trend
from tim_plugin.errors import BrokenJobError, TimError
from tim_plugin.failures import Failures
from tim_plugin.guard.batches import Examined, RecentBatches, examine
from tim_plugin.guard.checkpoints import CheckpointLog
from tim_plugin.guard.corrupt_rows import without_corrupt_rows
from tim_plugin.guard.files import AnomalyFiles
from tim_plugin.guard.incidents import IncidentLog
from tim_plugin.guard.live import Diagnoser
from tim_plugin.guard.notices import Notices
from tim_plugin.guard.syncs import SyncGuard
from tim_plugin.log import Throttle, logger

# A filter that discards more than this share of a batch's rows trains on a minority of them.
_DISCARDED = 0.5


class Guard:
    """A fault ends the run if it `stops`. The batch that shows one is saved among `files`, if given.

    A framework sets `before_stop` to save a checkpoint, which comes before the diagnosis since that may break the job.
    """

    def __init__(self, stops: bool, info: RunInfo, files: AnomalyFiles | None, record: RecordWriter) -> None:
        self.stops = stops
        self.info = info
        self.seconds = 0.0
        self.diagnoser: Diagnoser | None = None
        self.before_stop: Callable[[], object] = lambda: None
        self.failures = Failures("The guard")
        self.incidents = IncidentLog(record)
        self.notices = Notices(self.failures)
        self.incidents.listeners.append(self.notices)
        self.syncs = SyncGuard(info, self.incidents, record, self.failures)
        self.checkpoints = CheckpointLog(record, self.incidents)
        self._files = files
        self._record = record
        self._throttle = Throttle()
        self._examined: Examined | None = None
        self._recent = RecentBatches()
        self._trend = Trend()
        self._anomalies = 0
        self._repairs = 0
        self._rows_left_out = 0

    @property
    def step(self) -> int:
        return self.syncs.step

    @step.setter
    def step(self, step: int) -> None:
        self.syncs.step = step

    def resume(self, earlier: Record, step: int) -> None:
        """The launch starts at this step. Take the baseline and the checkpoints from what earlier ones recorded."""
        self.checkpoints.resume(earlier.checkpoints, step - 1)
        earlier.forget_from(step)
        levels = ((number, StepKL.from_record(values)) for number, values in sorted(earlier.steps.items()))
        self._trend = Trend((number, level) for number, level in levels if level)

    @property
    def sync_verified(self) -> float | None:
        """Returns the share of the engines' weights that the latest sync verified: 0 after a fault, and None if
        unchecked.
        """
        return 0.0 if self.syncs.findings else self.syncs.verified_share

    @contextmanager
    def checking(self, what: str) -> Iterator[None]:
        """Wraps the guard's own work, whose failure ends only a run that asked not to go unchecked."""
        started = time.perf_counter()
        try:
            with self.failures.contained(f"{what} is not checked", is_fatal=self.stops):
                yield
        finally:
            self.seconds += time.perf_counter() - started

    def check_batch(self, rollouts: Rollouts, trainer: Rows, rows: list[int], repairs: bool = False) -> list[int]:
        """Call this once a step, with the old policy's log-probs of `rows`.

        If it `repairs`, it returns the rows to leave out.
        """
        sync = self.known_of_sync()
        facts = self.capture_facts()
        findings = self.syncs.findings
        self.syncs.findings = []
        incidents = [Incident(fault, self.step, self.step) for fault in findings]
        evidence = Evidence(self.info, incidents=incidents, images=rollouts.image_differences())
        corrupt: list[int] = []

        def examine_rows(rows: list[int]) -> Examined:
            return examine(rollouts, trainer, rows, self.step, self.info, **sync)

        with self.checking("this batch"):
            if rows:
                self._examined = examined = examine_rows(rows)
                findings = _alarming(judge(replace(evidence, stats=examined.stats)))
                if repairs and findings and not evidence.incidents and not evidence.images:
                    corrupt, examined = without_corrupt_rows(examined, rows, examine_rows)
                if corrupt:
                    self._note_left_out(findings, len(corrupt), len(rows), facts)
                    self._examined = examined
                if examined.level:
                    self._trend.add(self.step, examined.level)
                    self._record.add_step(self.step, examined.level.for_record())
                evidence = replace(evidence, stats=examined.stats, rises=self._trend.current)
                if corrupt or evidence.rises:
                    findings = _alarming(judge(evidence))
                if not findings:
                    self._recent.hold(self.step, examined, facts)
        if findings:
            self._raise_alarm(findings, evidence, rollouts, sync, facts)
        return corrupt

    def _note_left_out(self, findings: list[Finding], count: int, rows: int, facts: Mapping[str, object]) -> None:
        self.incidents.begin_repair(self.step, findings[0])
        incident = self.incidents.note_repaired(self.step, findings[0])
        self._repairs += 1
        self._rows_left_out += count
        outcome = f"{count} of {rows} rows are proved corrupt, and are left out of the update."
        self._alarm(incident, f"{in_words(findings)} {outcome}", False, facts, "left out")

    def _raise_alarm(
        self,
        findings: list[Finding],
        evidence: Evidence,
        rollouts: Rollouts,
        sync: Mapping[str, object],
        facts: Mapping[str, object],
    ) -> None:
        is_fault = any(finding.severity == "fault" for finding in findings)
        if is_fault and self.stops:  # the diagnosis may end the job
            for finding in findings:
                self.incidents.note(self.step, finding)
            self.before_stop()
        # A defect is read off the log-probs or the images, and no experiment adds to it.
        if open_to_test := [finding for finding in findings if not _is_defect(finding)]:
            self._diagnose(open_to_test[0].cause, rollouts, sync, is_fault)
            live = self.diagnoser.recent(self.step) if self.diagnoser else None
            if live and live.findings:
                with self.checking("the live diagnosis"):
                    findings = _alarming(judge(replace(evidence, live=live))) or findings
        if any(stale_prefix_cache.NAME in (finding.cause, *finding.suspects) for finding in findings):
            self.syncs.doubts_prefix_cache = True
        incidents = [self.incidents.note(self.step, finding) for finding in findings]
        self._alarm(incidents[0], in_words(findings), is_fault, facts)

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
        """Returns what is known of the latest sync, for a live diagnosis."""
        return {"sync_verified": self.sync_verified, "sync_fault": next(iter(self.syncs.findings), None)}

    def capture_facts(self) -> dict[str, object]:
        """Returns what each row of a capture of this step records."""
        fault = next(iter(self.syncs.findings), None)
        return vars(self.info) | {"sync_verified": self.sync_verified, "sync_fault": fault and asdict(fault)}

    def check_filter(self, name: str, dropped: float, offered: float) -> None:
        """A filter is about to discard `dropped` of the batch's `offered` rows."""
        if dropped <= _DISCARDED * offered:
            return
        evidence = (
            f"{name} discards {dropped / offered:.0%} of the batch's rows, which biases training and can hide a bug. "
            "The tim/ mismatch metrics are measured before those rows are dropped."
        )
        fix = "Find the cause with `tim doctor`, and then choose a threshold with `tim calibrate`."
        incident = self.incidents.note(self.step, Finding(UNKNOWN, "unknown", 1, evidence, fix), "filter")
        if self.stops:
            self.before_stop()
        if self.stops and self._examined:
            self._diagnose("filter", self._examined.rollouts, self.known_of_sync())
        self._alarm(incident, f"{evidence} {fix}", True, self.capture_facts(), "filter")

    def note_stop(self, step: int, reason: str) -> None:
        """The run is ending. If that is for something other than an open fault, it becomes one."""
        if self.incidents.first_spoilt_step is None:
            self.incidents.note(step, Finding(UNKNOWN, "unknown", 1, reason, "See the end of the run's log."), "stop")

    def end_step(self) -> dict[str, float]:
        self.incidents.end_step(self.step)
        self.checkpoints.review()
        report: dict[str, float] = {
            "status": self.incidents.status,
            "anomalies": self._anomalies,
            "repairs": self._repairs + self.syncs.repaired,
            "rows_left_out": self._rows_left_out,
            "errors": self.failures.take_count(),
            "seconds": self.seconds,
        }
        if self.syncs.verified_share is not None:
            report["sync_verified_ratio"] = self.syncs.verified_share
        self._anomalies = self._repairs = self._rows_left_out = self.syncs.repaired = 0
        self.seconds = 0.0
        self._examined = None
        return {f"tim/guard/{name}": float(value) for name, value in report.items()}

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
    cause = all_causes().get(finding.cause)
    return cause is not None and bool(cause.defect or cause.image_fixes)
