"""Tells people of each incident: in the log, on a dashboard, and through their own `tim.on_incident`."""

import asyncio
import inspect
import queue
import threading
from collections.abc import Callable
from typing import Any

from tim_plugin.config.plugins import load_function
from tim_plugin.data.findings import Incident
from tim_plugin.errors import describe
from tim_plugin.failures import Failures
from tim_plugin.log import Throttle, logger

Dashboard = Callable[[Incident, str], None]
# Each cause is told this many times, and from then on ever less often.
_ALWAYS_TOLD = 8
# A user's function gets this long for a call before the next one starts, and at the end of the run for all of them.
_CALL_SECONDS = 60.0
_CLOSE_SECONDS = 10.0
_PENDING_CALLS = 1024


def notice(incident: Incident) -> str:
    finding = incident.finding
    cause = finding.cause if finding.is_named else "a gap of unknown cause"
    if incident.state == "open":
        return f"Incident opens at step {incident.first_step}: {cause}, a {finding.severity}. {finding.evidence}"
    if incident.state == "repaired":
        return f"Incident repaired at step {incident.first_step}: {cause}. A second check passed, before any update."
    return f"Incident ends: {cause}, at {incident.steps}. Step {incident.last_step + 1} did not show it."


class Notices:
    """A listener to an `IncidentLog`. A framework adds its `dashboards`."""

    def __init__(self, failures: Failures) -> None:
        self.dashboards: list[Dashboard] = []
        self._failures = failures
        self._throttle = Throttle(always=_ALWAYS_TOLD)

    def __call__(self, incident: Incident) -> None:
        if not self._throttle.is_due(f"{incident.finding.cause} {incident.finding.severity} {incident.state}"):
            return
        text = notice(incident)
        logger.warning("%s", text)
        for dashboard in self.dashboards:
            with self._failures.contained("an incident has not reached the dashboard"):
                dashboard(incident, text)


class UserHook:
    """A listener that calls `tim.on_incident` in order, on other threads, so that nothing it does holds the run up."""

    def __init__(self, reference: str) -> None:
        self._reference = reference
        self._throttle = Throttle()
        self._pending: queue.Queue[dict[str, Any] | threading.Event] = queue.Queue(_PENDING_CALLS)
        threading.Thread(target=self._serve, daemon=True).start()

    def __call__(self, incident: Incident) -> None:
        try:
            self._pending.put_nowait(incident.as_json())
        except queue.Full:
            self._warn("full", f"has {_PENDING_CALLS} calls waiting, so this incident is not passed to it")

    def wait(self) -> None:
        """Waits for the calls so far, but not for long."""
        reached = threading.Event()
        if not self._pending.full():
            self._pending.put_nowait(reached)
            reached.wait(_CLOSE_SECONDS)
        if not reached.is_set():
            logger.warning("tim.on_incident is still busy, and the run ends without waiting for it.")

    def _serve(self) -> None:
        while True:
            item = self._pending.get()
            if isinstance(item, threading.Event):
                item.set()
                continue
            call = threading.Thread(target=self._call, args=(item,), daemon=True)
            call.start()
            call.join(_CALL_SECONDS)
            if call.is_alive():
                self._warn("late", f"has not returned for {_CALL_SECONDS:.0f} s")

    def _call(self, incident: dict[str, Any]) -> None:
        try:
            result = load_hook(self._reference)(incident)
            if inspect.iscoroutine(result):
                asyncio.run(result)
        except BaseException as error:  # `sys.exit` too
            self._warn("error", f"failed with {describe(error)}")

    def _warn(self, kind: str, problem: str) -> None:
        if self._throttle.is_due(kind):
            logger.warning("tim.on_incident %s. Training goes on.", problem)


def load_hook(reference: str) -> Callable[..., Any]:
    return load_function(reference, "tim.on_incident", ("incident",))
