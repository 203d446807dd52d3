"""The registry, and the built-in corrections, one file each. Importing them registers them."""

from collections.abc import Callable

from torch import Tensor

from tim_plugin.corrections import divergence_gate, m2po, opsm, ratio_gate, sequence_rejection, tis

# Their weights are finite and at least 0 by construction, so `weigh` does not check them.
BUILT_IN = (
    divergence_gate.divergence_gate,
    m2po.m2po,
    opsm.opsm,
    ratio_gate.ratio_gate,
    sequence_rejection.sequence_rejection,
    tis.tis,
)
# These judge a token by the whole batch, and can still take it a few rows at a time.
IN_CHUNKS = {"m2po": m2po.in_chunks}
# These take `auto` as a threshold, and then only score each row, for `outliers` to judge.
ROW_SCORES: dict[str, Callable[..., Tensor]] = {
    "divergence_gate": divergence_gate.row_scores,
    "ratio_gate": ratio_gate.row_scores,
    "sequence_rejection": sequence_rejection.row_scores,
}
