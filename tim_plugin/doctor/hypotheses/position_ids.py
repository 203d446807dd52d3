"""One side numbers the tokens differently, or turns the numbers into other rotary angles."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor.rescore.lab import Change, Lab, Pass, replaced
from tim_plugin.doctor.rescore.search import Fit
from tim_plugin.doctor.rows import Array
from tim_plugin.doctor.table import Table
from tim_plugin.hf.types import Model

CAUSE = "position_ids"
_FIX = "Number each row's tokens from 0 without gaps on both sides, not counting padding or the rows packed before it."
_FIX_ROPE = (
    "Give both sides the same rope_theta, rope_scaling and sliding window: compare the config.json that each loads, "
    "actor_rollout_ref.model.override_config and the engine's own overrides."
)
_RULES = {
    "start": "positions start at {}",
    "response": "the response's positions are off by {}",
    "restart": "positions restart at 0 with the response",
    "padded": "positions count the prompt's left padding",
    "packed": "positions run on from the rows packed before",
    "constant": "every position is 0",
}
_EDGES = np.linspace(0.1, 0.9, 17)  # the quantiles of position that are tried, with tokens left on both sides
_NEAR = 4  # around an edge: this many positions, or this part of those before it
_CONTRAST, _JUMP = 5, 4  # of the gap after an edge to that before, overall and near it. Rounding grows only slowly
_DIRTY, _MOST_ROWS = 3, 0.8  # wrong positions strike nearly every row, where other faults strike some


def from_shape(table: Table) -> Finding | None:
    """Every row is clean up to the same position."""
    if np.ptp(table.position) < 2 * _NEAR:
        return None
    best: tuple[float, int, float, float] = (0.0, 0, 0.0, 0.0)
    for edge in np.unique(np.quantile(table.position, _EDGES).astype(int)):
        below = table.position < edge
        low, high = table.level(below), table.level(~below)
        # Just around the edge too, or a gap that starts at another place in each row would pass.
        width = max(_NEAR, (edge - table.position.min()) // _NEAR)
        near = np.abs(table.position - edge + 0.5) < width
        jump = table.level(near & ~below) / table.level(near & below)
        if high > _CONTRAST * low and jump > max(_JUMP, best[0]):
            best = jump, edge, low, high
    _, edge, low, high = best
    beyond = table.position >= edge
    if not edge or not _most_rows(table, beyond, low) or not table.level(beyond & (table.turn == 0)) > _CONTRAST * low:
        return None
    evidence = f"Rows are clean before position {edge} or so (median |d| {low:.2g}), and not after it ({high:.2g})."
    return Finding(CAUSE, "unknown", table.share(beyond) * (1 - low / high), evidence, f"{_FIX_ROPE} {_FIX}")


def _most_rows(table: Table, beyond: Array, low: float) -> bool:
    late, early = table.where(beyond), table.where(~beyond)
    dirty_after = (late.row_means(late.gap) > _DIRTY * low)[late.row_sums() > 0].mean()
    return bool(dirty_after > _MOST_ROWS and early.gap.mean() < late.gap.mean() / _CONTRAST)


@dataclass(frozen=True)
class Renumber(Change):
    rule: str
    by: int = 0

    def prepare(self, lab: Lab, run: Pass) -> None:
        run.positions, longest = [], max(row.prompt_length for row in lab.rows)
        for index, ids in zip(run.rows, run.token_ids, strict=True):
            row, plain = lab.rows[index], np.arange(len(ids))
            response = plain >= row.prompt_length
            offsets: dict[str, int | Array] = {
                "start": self.by,
                "response": self.by * response,
                "restart": -row.prompt_length * response,
                "padded": longest - row.prompt_length,
                "packed": sum(map(len, row.neighbours)),
                "constant": -plain,
            }
            run.positions.append(plain + offsets[self.rule])

    def describe(self, lab: Lab, side: Side) -> tuple[str, str]:
        return _RULES[self.rule].format(self.by), _FIX


@dataclass(frozen=True)
class Rope(Change):
    theta: float
    stretch: float = 1.0

    def prepare(self, lab: Lab, run: Pass) -> None:
        power = math.log(self.theta) / math.log(_theta(lab.model))
        run.contexts.append(replaced(_frequencies(run.model), lambda values: values**power / self.stretch))

    def describe(self, lab: Lab, side: Side) -> tuple[str, str]:
        if self.stretch != 1:
            return f"RoPE is scaled linearly by {self.stretch:g}", _FIX_ROPE
        return f"rope_theta is {self.theta:g}, not {_theta(lab.model):g}", _FIX_ROPE


def _frequencies(model: Model) -> list[Tensor]:
    return [values for name, values in model.named_buffers() if name.endswith("inv_freq")]


def _theta(model: Model) -> float:
    config = model.config.get_text_config()
    return (getattr(config, "rope_parameters", None) or vars(config)).get("rope_theta") or 1e4


def trials(fit: Fit) -> Iterator[Change]:
    lab = fit.lab
    yield from (Renumber("response", 1), Renumber("response", -1), Renumber("restart"), Renumber("constant"))
    if _frequencies(lab.model):  # only distances matter
        theta = _theta(lab.model)
        yield from (Rope(other) for other in sorted({1e4, 5e5, 1e6, theta * 10, theta / 10, theta / 100} - {theta, 1}))
        yield from (Rope(theta, stretch) for stretch in (2, 4, 0.5))
    else:
        yield from (Renumber("start", 1), Renumber("start", 2), Renumber("padded"))
        if lab.settings.pack is not None:
            yield Renumber("packed")
