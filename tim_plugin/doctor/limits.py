"""The largest k3 that is healthy, by what is known of the model and its precision."""

from collections.abc import Sequence
from dataclasses import dataclass

from tim_plugin.doctor.rows import Row
from tim_plugin.doctor.table import magnification

# NeMo-RL advises a k3 under 1e-3, and arXiv 2510.11370 has 7.5e-4 for a MoE with routing replay. This is twice that.
_REPLAYED = 0.002
# A capture with no routes may be from a MoE with no replay. Granite 3.1 1B in bfloat16 then comes to 0.0035.
ANY_MODEL = 0.005
# One run is reported to have collapsed at 0.013, so no explanation makes a larger k3 than this healthy.
_CEILING = 0.01
_ROOM = 2  # times what rounding is measured to give, which is taken from a few hundred tokens


@dataclass(frozen=True)
class Limit:
    k3: float
    basis: str

    def __str__(self) -> str:
        return f"{self.k3:.2g}, the limit for {self.basis}"


def healthy_limit(rows: Sequence[Row], rounding_k3: float = 0.0) -> Limit:
    """`rounding_k3` is what 16-bit arithmetic gives with this model, if that was measured."""
    if all(row.is_replayed for row in rows):
        k3, basis = _REPLAYED, "a MoE in 16 bits with routing replay"
    else:
        k3, basis = ANY_MODEL, "a dense model or MoE in 16 bits"
    if magnification(rows[0]) > 1:
        k3, basis = k3 * magnification(rows[0]), f"{basis} at temperature {rows[0].divisor:g}"
    if _ROOM * rounding_k3 > k3:
        k3, basis = _ROOM * rounding_k3, "this model, from its rounding in bfloat16"
    return Limit(k3, basis) if k3 < _CEILING else Limit(_CEILING, "any run, since one has collapsed at 0.013")
