"""A training batch as the trainer's driver holds it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tim_plugin.data.accumulator import Sums
from tim_plugin.data.batch import FLOOR
from tim_plugin.data.image_check import ImageDifference, RowImages
from tim_plugin.data.passthrough import Audit
from tim_plugin.data.trajectory import Trajectory

# A tensor for each row, or one padded tensor for all.
Rows = Sequence[Tensor] | Tensor


class RowGap(NamedTuple):
    """The sum of |d| over a row's compared tokens, and their number."""

    total: float
    tokens: int


class Measured(NamedTuple):
    """The totals of some rows' corrections and metrics, and each row's gap to the old policy."""

    totals: Sums
    gaps: Sequence[RowGap]


@dataclass
class Rollouts:
    """Rows of whole `token_ids`, and the response's part of the rest, on the CPU. A response need not be padded.

    `audits` is None for a row whose engine calls were not seen. `trainer_version` is the version of the weights
    behind `old_log_probs`, which is None under bypass. `load_routes` fetches the routes of some rows, which take
    `route_bytes` for each token. `width` is what the framework pads responses to, if that is more than the longest.
    `load_kept_sizes` fetches the size of each token's sampling set, where the trainer replays those.
    `load_images` fetches image files by their digests, the first ones first, until they pass a number of bytes.
    `lost_rows` have not reached the batch, because of their images.
    `measured` is given where the training ranks have measured these rows, and have stored their weights.
    """

    ids: Sequence[str]
    token_ids: Sequence[Tensor]
    prompt_lengths: Sequence[int]
    mask: Rows
    rollout_log_probs: Rows
    old_log_probs: Rows | None
    advantages: Rows | Callable[[list[int]], Sequence[Tensor]]
    audits: Sequence[Audit | None]
    trainer_version: int
    load_routes: Callable[[list[int]], Sequence[Tensor]] | None = None
    route_bytes: int = 0
    width: int = 0
    load_kept_sizes: Callable[[list[int]], Sequence[Tensor | None]] | None = None
    load_images: Callable[[Sequence[str], float], Mapping[str, bytes]] | None = None
    lost_rows: Sequence[tuple[str, ImageDifference]] = ()
    measured: Measured | None = None

    @cached_property
    def real_rows(self) -> list[int]:
        """Returns the rows that are not padding."""
        return [row for row, mask in enumerate(self.mask) if mask.numpy().any()]

    @cached_property
    def lengths(self) -> list[int]:
        return [mask.shape[0] for mask in self.mask]

    def images(self, row: int) -> RowImages | None:
        audit = self.audits[row]
        return audit.images if audit else None

    def image_differences(self) -> list[tuple[str, ImageDifference]]:
        """Each comes with the name of its row."""
        found = [(f"trajectory {name}, which veRL has dropped", difference) for name, difference in self.lost_rows]
        for row in self.real_rows:
            if (images := self.images(row)) and images.difference:
                found.append((f"trajectory {self.ids[row]}", images.difference))
        return found

    def on_policy(self, row: int) -> NDArray[np.bool_]:
        """Returns the tokens known to have been sampled with the trainer's version of the weights."""
        current = np.zeros(self.lengths[row], bool)
        audit = self.audits[row]
        offset = self.prompt_lengths[row]
        for start, end, version in audit.versions if audit else ():
            current[max(start - offset, 0) : max(end - offset, 0)] = version == self.trainer_version
        return current

    def compared(self, row: int, trainer: Rows) -> tuple[NDArray[np.bool_], NDArray[np.floating]]:
        """Returns a row's sampled tokens that have a real log-prob on both sides, and d, which is 0 at the others."""
        rollout = as_array(self.rollout_log_probs[row])
        old = as_array(trainer[row])
        usable = self.mask[row].numpy().astype(bool) & (np.minimum(rollout, old) > FLOOR)
        usable &= np.maximum(rollout, old) < np.inf
        return usable, np.subtract(old, rollout, where=usable, out=np.zeros_like(old))

    def gap(self, row: int, trainer: Rows) -> RowGap:
        if self.measured and trainer is self.old_log_probs:
            return self.measured.gaps[row]
        usable, d = self.compared(row, trainer)
        return RowGap(float(np.abs(d).sum()), int(np.count_nonzero(usable)))

    def mean_advantages(self, rows: list[int]) -> list[float]:
        """The mean is over each row's sampled tokens. `advantages` may be a function that fetches some rows of them."""
        if callable(self.advantages):
            found = self.advantages(rows)
        else:
            found = [self.advantages[row] for row in rows]
        return [float(values[self.mask[row].bool()].float().mean()) for row, values in zip(rows, found, strict=True)]

    def copy_of(self, rows: Sequence[int], trainer: Rows) -> "Rollouts":
        """Returns some rows that hold on to none of the batch's memory.

        They have no routes, and their advantages are NaN.
        """

        def copied(column: Rows) -> list[Tensor]:
            return [column[row].clone() for row in rows]

        return Rollouts(
            [self.ids[row] for row in rows],
            copied(self.token_ids),
            [self.prompt_lengths[row] for row in rows],
            copied(self.mask),
            copied(self.rollout_log_probs),
            copied(trainer),
            [torch.tensor(torch.nan).expand(self.lengths[row]) for row in rows],
            [self.audits[row] for row in rows],
            self.trainer_version,
            load_images=self.load_images,
        )

    def spread(self, row: int, values: Tensor) -> list[float]:
        """Returns one row of a response tensor, lined up with `token_ids`; 0 where nothing was sampled."""
        prompt = self.prompt_lengths[row]
        response = values.masked_fill(self.mask[row] == 0, 0)[: len(self.token_ids[row]) - prompt]
        return [0] * prompt + response.tolist()

    def trajectory(self, row: int, routes: Tensor | None = None) -> Trajectory:
        mask = [int(sampled) for sampled in self.spread(row, self.mask[row])]
        audit = self.audits[row]
        versions: list[int | None] = [None] * len(mask)
        for start, end, version in audit.versions if audit else ():
            versions[start:end] = [version if sampled else None for sampled in mask[start:end]]
        return Trajectory(
            token_ids=self.token_ids[row].tolist(),
            mask=mask,
            rollout_log_probs=self.spread(row, self.rollout_log_probs[row]),
            weight_versions=versions if audit and audit.versions else None,
            routes=routes,
        )


def padded(rows: Sequence[Tensor], width: int) -> Tensor:
    """Returns [rows, width] on the CPU, with 0 after each row's end."""
    values = rows[0].new_zeros(len(rows), width)
    for place, row in zip(values, rows, strict=True):
        place[: row.shape[0]] = row[:width]
    return values


def as_array(values: Tensor) -> NDArray[Any]:
    """16-bit floats are widened, and the rest shares its memory."""
    return (values.float() if values.dtype in (torch.bfloat16, torch.float16) else values).numpy()
