"""The engine's likeliest tokens at each position, with their log-probs."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from tim_plugin.data.batch import FLOOR
from tim_plugin.data.sampling_sets import SamplingSets
from tim_plugin.errors import TimError


@dataclass(frozen=True, eq=False)
class TopLogProbs:
    """`tokens` holds each position's ids end to end, and `log_probs` a float32 for each. A prompt has none."""

    tokens: SamplingSets
    log_probs: Tensor

    def __post_init__(self) -> None:
        if self.log_probs.shape != self.tokens.ids.shape:
            raise TimError(f"there are {self.log_probs.numel()} top log-probs for {len(self.tokens.ids)} ids")

    @classmethod
    def from_dense(cls, ids: Tensor, log_probs: Tensor) -> "TopLogProbs":
        """The input is shaped [positions, k]. Tokens that cannot be sampled are left out."""
        used = log_probs > FLOOR
        return cls(SamplingSets(ids[used].int(), used.sum(-1, dtype=torch.int32)), log_probs[used].float())

    @classmethod
    def none(cls, positions: int) -> "TopLogProbs":
        return cls(SamplingSets.whole(positions), torch.empty(0, dtype=torch.float32))

    @classmethod
    def cat(cls, parts: Iterable["TopLogProbs"]) -> "TopLogProbs":
        parts = list(parts)
        return cls(SamplingSets.cat(part.tokens for part in parts), torch.cat([part.log_probs for part in parts]))

    def __len__(self) -> int:
        return len(self.tokens)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TopLogProbs) and self.tokens == other.tokens and self.log_probs.equal(other.log_probs)

    def __getitem__(self, positions: slice | Tensor) -> "TopLogProbs":
        places, sizes = self.tokens.places(positions)
        return TopLogProbs(SamplingSets(self.tokens.ids[places], sizes), self.log_probs[places])

    def dense(self, device: torch.device | None = None) -> tuple[Tensor, Tensor]:
        """Returns the ids and the log-probs as [positions, k]. An unused slot has id 0 and log-prob -inf."""
        sizes = self.tokens.sizes
        used = torch.arange(int(sizes.max()) if len(sizes) else 0) < sizes[:, None]
        ids = torch.zeros_like(used, dtype=torch.long)
        log_probs = torch.full(used.shape, -torch.inf)
        ids[used] = self.tokens.ids.long()
        log_probs[used] = self.log_probs
        return ids.to(device), log_probs.to(device)
