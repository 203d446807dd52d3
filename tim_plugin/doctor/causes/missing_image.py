"""One side scores a row without its image."""

from collections.abc import Iterator
from dataclasses import dataclass

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor.cause import Cause, Cost, Residual
from tim_plugin.doctor.rescore.changes import Change, Description, Pass
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.scorer import Scorer

NAME = "missing_image"
_FIXES = {
    "trainer": (
        "Have the agent loop return every image in multi_modal_data, and the batch carry multi_modal_inputs "
        "(pixel_values and their grids) to the trainer's forward pass."
    ),
    "engine": "Have the agent loop send the images with each request, as image_data.",
}


@dataclass(frozen=True)
class WithoutImages(Change):
    def prepare(self, scorer: Scorer, run: Pass) -> None:
        run.images = [() for _ in run.images]

    def describe(self, scorer: Scorer, side: Side) -> Description:
        return Description("it is given no image", _FIXES[side])


def trials(fit: Fit) -> Iterator[Change]:
    if any(row.image_files for row in fit.scorer.rows):
        yield WithoutImages()


def from_residual(residual: Residual) -> Finding | None:
    """Where a capture lacks the images, the model is run without. The side that it then matches had none either."""
    if not residual.lacks_images:
        return None
    side: Side = "trainer" if residual.side == "engine" else "engine"
    evidence = (
        f"These rows hold image tokens. The model gives the {side}'s log-probs when it is run without any image, and "
        f"is a mean |d| of {residual.fit.distance:.2g} from the {residual.side}'s."
    )
    return Finding(NAME, side, residual.share, evidence, _FIXES[side])


CAUSE = Cause(NAME, trials=trials, cost=Cost.FEW_PASSES, from_residual=from_residual, image_fixes=_FIXES)
