"""One side has a row's images in another order."""

from collections.abc import Iterator
from dataclasses import dataclass

from tim_plugin.data.findings import Side
from tim_plugin.doctor.cause import Cause, Cost
from tim_plugin.doctor.rescore.changes import Change, Description, Pass
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.scorer import Scorer

NAME = "image_order"
_FIX = "Keep one list of images, in the order of their placeholders, for image_data and for multi_modal_data."


@dataclass(frozen=True)
class Reversed(Change):
    per_row = True

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        run.images = [images[::-1] for images in run.images]

    def describe(self, scorer: Scorer, side: Side) -> Description:
        return Description("it is given a row's images in reverse order", _FIX)


def trials(fit: Fit) -> Iterator[Change]:
    if any(len(row.image_files) > 1 for row in fit.scorer.rows):
        yield Reversed()


CAUSE = Cause(NAME, trials=trials, cost=Cost.FEW_PASSES, image_fixes={"trainer": _FIX, "engine": _FIX})
