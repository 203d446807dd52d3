"""The tokens that top-k and top-p kept at each position, so that the trainer normalises over the same ones."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tim_plugin.errors import TimError


@dataclass(frozen=True, eq=False)
class SamplingSets:
    """One set for each position, end to end: `sizes[i]` of the int32 `ids` each. Size 0 is the whole vocabulary."""

    ids: Tensor
    sizes: Tensor

    def __post_init__(self) -> None:
        if self.ids.dim() != 1 or self.sizes.dim() != 1 or (self.sizes < 0).any() or self.sizes.sum() != len(self.ids):
            raise TimError(f"sampling sets hold {self.ids.numel()} ids, but their sizes add to {int(self.sizes.sum())}")

    @classmethod
    def from_lists(cls, sets: Sequence[Sequence[int]]) -> "SamplingSets":
        ids = [token for kept in sets for token in kept]
        sizes = [len(kept) for kept in sets]
        return cls(torch.tensor(ids, dtype=torch.int32), torch.tensor(sizes, dtype=torch.int32))

    @classmethod
    def from_mask(cls, kept: Tensor) -> "SamplingSets":
        """The mask is bool [positions, vocabulary]."""
        kept = kept & ~kept.all(-1, keepdim=True)
        return cls(kept.nonzero()[:, 1].int(), kept.sum(-1, dtype=torch.int32))

    @classmethod
    def whole(cls, positions: int) -> "SamplingSets":
        """Returns sets with no truncation, as for a prompt."""
        return cls(torch.empty(0, dtype=torch.int32), torch.zeros(positions, dtype=torch.int32))

    @classmethod
    def cat(cls, parts: Iterable["SamplingSets"]) -> "SamplingSets":
        parts = list(parts)
        return cls(torch.cat([part.ids for part in parts]), torch.cat([part.sizes for part in parts]))

    def __len__(self) -> int:
        return len(self.sizes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SamplingSets) and self.sizes.equal(other.sizes) and self.ids.equal(other.ids)

    def __getitem__(self, positions: slice | Tensor) -> "SamplingSets":
        """Returns the sets at a slice or a tensor of positions."""
        places, sizes = self.places(positions)
        return SamplingSets(self.ids[places], sizes)

    def places(self, positions: slice | Tensor) -> tuple[Tensor, Tensor]:
        """Returns where in `ids` the sets at these positions are, and their sizes."""
        if isinstance(positions, Tensor):
            positions = positions.to(self.sizes.device)
        sizes = self.sizes[positions]
        shift = self.sizes.cumsum(0)[positions] - sizes.cumsum(0)
        offsets = shift.repeat_interleave(sizes)
        return offsets + torch.arange(len(offsets), device=offsets.device), sizes

    def members(self, tokens: Tensor, vocabulary: int) -> tuple[Tensor, Tensor, Tensor]:
        """Returns each id's position, the ids, and which positions keep everything, on the device of `tokens`."""
        if tokens.shape != (len(self),):
            raise TimError(f"there are {len(self)} sampling sets for tokens shaped {list(tokens.shape)}")
        ids = self.ids.to(tokens.device).long()
        sizes = self.sizes.to(tokens.device).long()
        if ((ids < 0) | (ids >= vocabulary)).any():
            raise TimError(f"sampling sets hold ids from {ids.min()} to {ids.max()}; the model has {vocabulary}")
        positions = torch.repeat_interleave(sizes)
        whole = sizes == 0
        holds_token = whole.index_fill(0, positions[ids == tokens[positions]], True)
        if not holds_token.all():
            first = int((~holds_token).nonzero()[0])
            raise TimError(
                f"token {int(tokens[first])} is not in sampling set {first}, from which it was drawn: "
                "the sets are out of step with the tokens. Cut and shift them together"
            )
        return positions, ids, whole


def truncate(logits: Tensor, top_p: float, top_k: int) -> Tensor:
    """Returns `logits`, already divided by the temperature, with -inf outside top-k and top-p.

    top-p counts the probabilities that top-k left, renormalised.
    """
    kept = logits
    if 0 < top_k < logits.shape[-1]:
        kept = logits.masked_fill(logits < logits.topk(top_k).values[..., -1:], -torch.inf)
    if top_p < 1:
        probs, order = kept.softmax(-1).sort(descending=True, stable=True)
        beyond = probs.cumsum(-1) - probs >= top_p
        kept = kept.masked_fill(torch.empty_like(beyond).scatter_(-1, order, beyond), -torch.inf)
    return kept


def log_probs_over_sets(logits: Tensor, tokens: Tensor, sets: SamplingSets, temperature: float = 1.0) -> Tensor:
    """Returns, as float32 [positions]: each token's log-prob with `logits`, [positions, vocabulary], normalised over
    its set.
    """
    return restricted(logits, tokens, sets, temperature).gather(-1, tokens[:, None])[:, 0]


def restricted(logits: Tensor, tokens: Tensor, sets: SamplingSets, temperature: float = 1.0) -> Tensor:
    """Returns `log_probs_over_sets` for the whole vocabulary, with -inf outside each set."""
    positions, ids, whole = sets.members(tokens, logits.shape[-1])
    outside = (~whole)[:, None].repeat(1, logits.shape[-1])
    outside[positions, ids] = False
    # The engine's own operations in its order, so that equal logits give equal bits.
    return tempered(logits, temperature).masked_fill(outside, -torch.inf).log_softmax(-1)


def tempered(logits: Tensor, temperature: float) -> Tensor:
    if not 0 < temperature < torch.inf:
        raise TimError(f"temperature is {temperature}; sampling sets need a finite one above 0")
    # By a tensor, as in the trainer: CUDA turns division by a number into a product, which rounds otherwise.
    if temperature == 1:
        return logits.float()
    return logits.float() / torch.full((1,), temperature, device=logits.device)
