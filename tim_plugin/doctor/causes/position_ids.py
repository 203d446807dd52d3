"""One side numbers the tokens differently, or turns the numbers into other rotary angles."""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor.cause import Cause, Pattern
from tim_plugin.doctor.live.comparisons import Comparisons
from tim_plugin.doctor.rescore.changes import Change, Description, Pass
from tim_plugin.doctor.rescore.edits import (
    attention_modules,
    edited_weights,
    replaced,
)
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.scorer import Scorer
from tim_plugin.doctor.rows import Array
from tim_plugin.doctor.table import Table
from tim_plugin.hf.types import Model

NAME = "position_ids"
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
    "packed": "positions continue from the rows packed before",
    "constant": "every position is 0",
    "frozen": "the response's positions do not advance",
    "padded response": "the response's positions count the prompt's padding",
    "wrapped": "positions restart at 0 every {} tokens",
    "clamped": "positions stop at {}",
    "halves": "positions restart at 0 in the middle of each row",
    "tool": "positions do not count the tokens between turns",
    "bfloat16": "positions are rounded to bfloat16",
}
_OFFSETS = (4, 16, 64, 256)  # from which a shift by some padding is sought
_EDGES = np.linspace(0.1, 0.9, 17)  # the quantiles of position that are tried, with tokens left on both sides
_NEAR = 4  # around an edge: this many positions, or this part of those before it

# Of the gap after an edge to that before, overall and near it. Rounding grows only slowly.
_CONTRAST = 5
_JUMP = 4


# Wrong positions strike nearly every row, where other faults strike some.
_DIRTY = 3
_MOST_ROWS = 0.8


def pattern(table: Table) -> Finding | None:
    """Every row is clean up to the same position."""
    if np.ptp(table.position) < 2 * _NEAR:
        return None
    best: tuple[float, int, float, float] = (0.0, 0, 0.0, 0.0)
    for edge in np.unique(np.quantile(table.position, _EDGES).astype(int)):
        below = table.position < edge
        low = table.level(below)
        high = table.level(~below)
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
    return Finding(NAME, "unknown", table.share(beyond) * (1 - low / high), evidence, f"{_FIX_ROPE} {_FIX}")


def _most_rows(table: Table, beyond: Array, low: float) -> bool:
    late = table.where(beyond)
    early = table.where(~beyond)
    dirty_after = (late.row_means(late.gap) > _DIRTY * low)[late.row_sums() > 0].mean()
    return bool(dirty_after > _MOST_ROWS and early.gap.mean() < late.gap.mean() / _CONTRAST)


@dataclass(frozen=True)
class Renumber(Change):
    rule: str
    by: int = 0

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        run.positions = []
        longest = max(row.prompt_length for row in scorer.rows)
        for index, ids in zip(run.rows, run.token_ids, strict=True):
            row = scorer.rows[index]
            plain = np.arange(len(ids))
            response = plain >= row.prompt_length
            offsets: dict[str, int | Array] = {
                "start": self.by,
                "response": self.by * response,
                "restart": -row.prompt_length * response,
                "padded": longest - row.prompt_length,
                "packed": sum(map(len, row.neighbours)),
                "constant": -plain,
                "frozen": (row.prompt_length - self.by - plain) * response,
                "padded response": ((self.by or longest) - row.prompt_length) * response,
                "wrapped": plain % max(self.by, 1) - plain,
                "clamped": np.minimum(plain, self.by) - plain,
                "halves": -(half := (len(row.mask) + 1) // 2) * (plain >= half),
                "tool": -np.cumsum(response & ~np.resize(row.mask, len(ids))),
                "bfloat16": torch.from_numpy(plain).bfloat16().long().numpy() - plain,
            }
            run.positions.append(plain + offsets[self.rule])

    def describe(self, scorer: Scorer, side: Side) -> Description:
        return Description(_RULES[self.rule].format(self.by), _FIX, "position_ids")


@dataclass(frozen=True)
class Rope(Change):
    theta: float
    stretch: float = 1.0

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        power = math.log(self.theta) / math.log(_theta(scorer.model))
        run.contexts.append(replaced(_frequencies(run.model), lambda values: values**power / self.stretch))

    def describe(self, scorer: Scorer, side: Side) -> Description:
        if self.stretch != 1:
            return Description(f"RoPE is scaled linearly by {self.stretch:g}", _FIX_ROPE, "rope_scaling")
        return Description(f"rope_theta is {self.theta:g}, not {_theta(scorer.model):g}", _FIX_ROPE, "rope_theta")


@dataclass(frozen=True)
class RoundedFrequencies(Change):
    dtype: torch.dtype

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        run.contexts.append(replaced(_frequencies(run.model), lambda values: values.to(self.dtype).float()))

    def describe(self, scorer: Scorer, side: Side) -> Description:
        fix = "Keep RoPE's inv_freq in float32: a cast of the whole model, or FSDP's buffer_dtype, rounds it."
        return Description(f"RoPE's frequencies are rounded to {self.dtype}", fix, "inv_freq")


@dataclass(frozen=True)
class Pairing(Change):
    """RoPE turns pairs of a head's dimensions: neighbours, or i and i + half. `groups` is 2, or -1 for the inverse."""

    groups: int

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        width = getattr(attention_modules(run.model)[0], "head_dim", 0)
        order = torch.arange(width).view(self.groups, -2 // self.groups if self.groups > 0 else 2).T.flatten()

        def reorder(name: str, weight: Tensor) -> Tensor | None:
            is_rotated = re.search(r"\.[qk]_(proj|norm)\.", name)
            if not is_rotated:
                return None
            return weight.unflatten(0, (-1, width))[:, order].flatten(0, 1)

        run.contexts.append(edited_weights(run.model, reorder))

    def describe(self, scorer: Scorer, side: Side) -> Description:
        fix = (
            "Use the checkpoint's RoPE layout on that side (is_neox_style, rotary_interleaved), and check whether its "
            "loader permutes the rows of q_proj and k_proj."
        )
        return Description("RoPE pairs each head's dimensions the other way", fix, "rope_interleave")


def _frequencies(model: Model) -> list[Tensor]:
    return [values for name, values in model.named_buffers() if name.endswith("inv_freq")]


def _theta(model: Model) -> float:
    config = model.config.get_text_config()
    return (getattr(config, "rope_parameters", None) or vars(config)).get("rope_theta") or 1e4


def trials(fit: Fit) -> Iterator[Change]:
    scorer = fit.scorer
    yield from (Renumber("response", 1), Renumber("response", -1), Renumber("restart"), Renumber("constant"))
    if _frequencies(scorer.model):  # only distances matter
        theta = _theta(scorer.model)
        others = {1e4, 1e5, 5e5, 1e6, theta * 10, theta / 10, theta / 100} - {theta, 1}
        yield from map(Rope, sorted(others))
        yield from (Rope(theta, stretch) for stretch in (2, 4, 8, 0.5))
        yield from (Pairing(2), Pairing(-1), RoundedFrequencies(torch.bfloat16))
    else:
        yield from (Renumber("start", 1), Renumber("start", 2), Renumber("padded"))
        if scorer.rows[0].pack is not None:
            yield Renumber("packed")
    yield from map(Renumber, ("frozen", "padded response", "halves", "tool", "bfloat16"))
    yield Renumber("frozen", 1)
    if fit.onsets:
        edge = min(fit.onsets) - 1
        yield from (Renumber(rule, at) for rule in ("wrapped", "clamped") for at in (edge, edge - 1))
    for rule in ("response", "start")[: 1 if _frequencies(scorer.model) else 2]:
        make = functools.partial(Renumber, rule)
        for offset in fit.climb(make, _OFFSETS, (1, 2 * _OFFSETS[-1])):
            yield make(offset)
            yield Renumber("padded response", scorer.rows[fit.worst_row].prompt_length + offset)


def in_prefill(compared: Comparisons) -> Finding | None:
    return compared.from_inputs("positions", NAME, "position ids other than 0, 1, 2 and so on", _FIX)


CAUSE = Cause(
    NAME,
    patterns=(Pattern(pattern, rank=60, is_conclusive=False),),
    trials=trials,
    order=4,
    from_live={"prefill": in_prefill},
)
