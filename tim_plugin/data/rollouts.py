"""A training batch as the trainer's driver holds it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tim_plugin.data.passthrough import Audit
from tim_plugin.data.trajectory import Trajectory


@dataclass
class Rollouts:
    """Rows of whole `token_ids`, and [rows, response tokens] tensors, padded on the right.

    `audits` is None for a row whose engine calls were not seen. `trainer_version` is the version of the weights
    behind `old_log_probs`, which is None under bypass. `load_routes` fetches the routes of some rows.
    """

    ids: Sequence[str]
    token_ids: Sequence[Tensor]
    prompt_lengths: Sequence[int]
    mask: Tensor
    rollout_log_probs: Tensor
    old_log_probs: Tensor | None
    advantages: Tensor
    audits: Sequence[Audit | None]
    trainer_version: int
    load_routes: Callable[[list[int]], Sequence[Tensor]] | None = None

    def real_rows(self) -> list[int]:
        """The rows that are not padding."""
        return self.mask.any(-1).nonzero()[:, 0].tolist()

    def on_policy(self) -> Tensor:
        """The tokens known to have been sampled with the trainer's version of the weights."""
        current = torch.zeros_like(self.mask, dtype=torch.bool)
        flags = current.numpy()  # a slice of a tensor costs twenty times as much
        for row, (audit, offset) in enumerate(zip(self.audits, self.prompt_lengths, strict=True)):
            for start, end, version in audit.versions if audit else ():
                flags[row, max(start - offset, 0) : max(end - offset, 0)] = version == self.trainer_version
        return current

    def spread(self, row: int, values: Tensor) -> list[float]:
        """One row of a response tensor, lined up with `token_ids`; 0 where nothing was sampled."""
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
