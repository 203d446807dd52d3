"""Log-probs that are NaN, infinite, absent or at an engine's floor."""

from tim_plugin.doctor.cause import Cause, Defect
from tim_plugin.doctor.rows import Array
from tim_plugin.doctor.table import Table, is_finite

NAME = "non_finite"
WHAT = "null, NaN, infinite or at the floor of -9999"
FIX = {
    "engine": "Look for overflow in the engine: use bfloat16 in place of float16, and check its quantisation scales. "
    "A floor means that the token was outside the distribution that the engine reported.",
    "trainer": "Look for overflow or diverged weights in the trainer, and for a mask on its logits that "
    "excludes tokens which the engine can sample.",
}


def mark(table: Table) -> Array:
    return ~is_finite(table.rollout)


CAUSE = Cause(NAME, is_bug=False, defect=Defect(mark, WHAT, FIX))  # such tokens are dropped in any case
