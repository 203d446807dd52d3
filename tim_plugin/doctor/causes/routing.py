"""The two sides send tokens to different experts. The scorer replays a capture's routes unless told otherwise."""

from collections.abc import Iterator
from dataclasses import dataclass

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor.cause import Cause
from tim_plugin.doctor.live.comparisons import Comparisons
from tim_plugin.doctor.rescore.changes import Change, Description, Pass
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.scorer import Scorer

NAME = "routing"
_MOST = 0.5  # of the gap. An engine that decodes wrongly records odd routes too
FIX_RECORD = "Line the routes up with the tokens: row i holds the experts that token i went through as input."


@dataclass(frozen=True)
class Reroute(Change):
    """The recorded routes moved by `shift` tokens, or with None the router's own choice."""

    shift: int | None

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        if self.shift:
            run.routes = [rows.roll(self.shift, 0) for rows in run.routes or ()]
        else:
            run.routes = None

    def describe(self, scorer: Scorer, side: Side) -> Description:
        if self.shift:
            return Description(
                f"the recorded routes are moved by {self.shift:+d} token", FIX_RECORD, f"shift={self.shift}"
            )
        if side == "engine":
            fix = "The recorded routes are not those that the engine used. Check how they are captured and joined."
        else:
            fix = "Replay the engine's routes in the trainer: ++tim.routing_replay=true"
        return Description("the router picks its own experts in place of the recorded ones", fix, "routing_replay")


def trials(fit: Fit) -> Iterator[Change]:
    return map(Reroute, (None, 1, -1) if fit.scorer.routes else ())


def in_trainer(compared: Comparisons) -> Finding | None:
    has_lagged = any(row.lag is not None and row.lag.any() for row in compared.table.rows)
    if has_lagged or "prefill" not in compared.columns or compared.differ("prefill", "alone") or compared.decode_gap:
        return None
    size = compared.differ("replayed", "alone")
    if compared.share(size) < _MOST:
        return None
    evidence = (
        "With its own routes the trainer matches the engine. With the recorded ones it is off by a mean |d| of "
        f"{size:.2g}, so the recorded routes do not belong to these tokens."
    )
    return Finding(NAME, "trainer", compared.share(size), evidence, FIX_RECORD)


CAUSE = Cause(NAME, trials=trials, from_live={"trainer": in_trainer})
