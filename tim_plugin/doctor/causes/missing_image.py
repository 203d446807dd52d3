"""One side scores a row without its image."""

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor.cause import Cause, Cost, Residual

NAME = "missing_image"
_FIXES = {
    "trainer": "Have the batch carry multi_modal_inputs (pixel_values and their grids) to the trainer's forward pass.",
    "engine": "Have the agent loop send the images with each request, as image_data.",
}


def from_residual(residual: Residual) -> Finding | None:
    """A capture holds no pixels, so the model is run without them. The side that it then matches had none either."""
    if not residual.lacks_images:
        return None
    side: Side = "trainer" if residual.side == "engine" else "engine"
    evidence = (
        f"These rows hold image tokens. The model gives the {side}'s log-probs when it is run without any image, and "
        f"is a mean |d| of {residual.fit.distance:.2g} from the {residual.side}'s."
    )
    return Finding(NAME, side, residual.share, evidence, _FIXES[side])


CAUSE = Cause(NAME, cost=Cost.LOGITS, from_residual=from_residual)
