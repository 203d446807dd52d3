"""The two sides send tokens to different experts. The lab replays a capture's routes unless told otherwise."""

from collections.abc import Iterator
from dataclasses import dataclass

from tim_plugin.data.findings import Side
from tim_plugin.doctor.rescore.lab import Change, Lab, Pass
from tim_plugin.doctor.rescore.search import Fit

CAUSE = "routing"
FIX_RECORD = "Line the routes up with the tokens: row i holds the experts that token i went through as input."


@dataclass(frozen=True)
class Reroute(Change):
    """The recorded routes moved by `shift` tokens, or with None the router's own choice."""

    shift: int | None

    def prepare(self, lab: Lab, run: Pass) -> None:
        run.routes = [rows.roll(self.shift, 0) for rows in run.routes or ()] if self.shift else None

    def describe(self, lab: Lab, side: Side) -> tuple[str, str]:
        if self.shift:
            return f"the recorded routes are moved by {self.shift:+d} token", FIX_RECORD
        if side == "engine":
            fix = "The recorded routes are not those that the engine used. Check how they are captured and joined."
        else:
            fix = "Replay the engine's routes in the trainer: ++tim.routing_replay=true"
        return "the router picks its own experts in place of the recorded ones", fix


def trials(fit: Fit) -> Iterator[Change]:
    return map(Reroute, (None, 1, -1) if fit.lab.routes else ())
