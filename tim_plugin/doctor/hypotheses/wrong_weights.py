"""What is left when no experiment reproduces a side: another policy, or numbers that are no policy's."""

import numpy as np

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor.table import Table

CAUSE = "wrong_weights"
FIX = (
    "Compare that side's weights with the checkpoint, tensor by tensor and buffers included: the order of experts, "
    "fused and sharded matrices, and scales. The guard does so after each sync. If it may hold an older checkpoint, "
    "pass that as --earlier."
)
_WILD, _STANDARD_ERRORS = 3, 2.5  # d is capped so that no one token decides the mean, which may exceed 1 by chance


def is_a_policy(table: Table) -> bool:
    """Whichever of two real policies drew the tokens, the other's ratio to it averages at most 1.

    Errors in the numbers themselves raise the mean in both directions.
    """
    for sign in (1, -1):
        ratios = np.exp((sign * table.d).clip(max=_WILD))
        if ratios.mean() - 1 < _STANDARD_ERRORS * ratios.std() / np.sqrt(len(ratios)):
            return True
    return False


def by_elimination(side: Side, share: float, distance: float, noise: float) -> Finding:
    evidence = (
        f"The {side}'s log-probs are those of a real policy, but not of this model: mean |d| is {distance:.2g} where "
        f"rounding gives {noise:.2g}, and no setting, context, route or quantisation that was tried reproduces them."
    )
    return Finding(CAUSE, side, share, evidence, FIX, tested=True)
