"""Puts each incident, as text, on those of veRL's dashboards that take any."""

import textwrap
import weakref
from collections.abc import Callable
from typing import Any

from tim_plugin.data.findings import Incident

_TAG = "tim/guard/incident"

# W&B's limits, in characters.
_WANDB_TITLE = 64
_WANDB_TEXT = 4096


class Dashboards:
    """What comes before veRL has made its `Tracking` waits for it, as an incident in the first sync does."""

    def __init__(self) -> None:
        # A weak reference, since veRL's older trainer closes its dashboards only by dropping it.
        self._tracking: Callable[[], Any] = lambda: None
        self._waiting: list[tuple[Incident, str]] = []

    def __call__(self, incident: Incident, text: str) -> None:
        self._waiting.append((incident, text))
        self._send()

    def connect(self, tracking: Any) -> None:
        self._tracking = weakref.ref(tracking)
        self._send()

    def log(self, metrics: dict[str, float], step: int) -> None:
        """This is for a step that veRL will not log."""
        if tracking := self._tracking():
            tracking.log(data=metrics, step=step)

    def _send(self) -> None:
        while (tracking := self._tracking()) and self._waiting:
            incident, text = self._waiting.pop(0)
            backends = tracking.logger
            if board := backends.get("tensorboard"):
                _add_text(board.writer, incident, text)
            if wandb := backends.get("wandb"):
                _alert(wandb, incident, text)


def _add_text(writer: Any, incident: Incident, text: str) -> None:
    """TensorBoard reads Markdown, in which indented text stays as it is."""
    step = incident.last_step + (incident.state == "passed")
    writer.add_text(f"{_TAG}/{incident.state}", textwrap.indent(text, "    "), step)
    writer.flush()


def _alert(wandb: Any, incident: Incident, text: str) -> None:
    level = "INFO"
    if incident.state == "open":
        level = "ERROR" if incident.finding.severity == "fault" else "WARN"
    title = f"tim-plugin: {incident.finding.cause} ({incident.state})"
    wandb.alert(title=title[:_WANDB_TITLE], text=text[:_WANDB_TEXT], level=level, wait_duration=0)
