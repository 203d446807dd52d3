"""One rollout: tokens, mask, log-probs and routes, always in step."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from torch import Tensor

from tim_plugin.data.routes import merge_routes
from tim_plugin.data.sampling_sets import SamplingSets
from tim_plugin.data.top_log_probs import TopLogProbs
from tim_plugin.errors import TimError


@dataclass(eq=False)
class Trajectory:
    """Sequences of one length, prompt included.

    `mask[i]` is 1 where the policy sampled token i. There, `rollout_log_probs[i]` is
    log p(token i | tokens before i) and `weight_versions[i]` is the version of the weights that sampled it.
    Elsewhere they are 0 and None.

    `routes[i]`, [MoE layers, top-k], holds the experts that token i went through as input, and so bears on the
    tokens after it. Sampling set i is the one that token i was drawn from, and `top_log_probs` holds the
    likeliest tokens of that draw.
    """

    token_ids: Sequence[int]
    mask: Sequence[int]
    rollout_log_probs: Sequence[float]
    weight_versions: Sequence[int | None] | None = None
    routes: Tensor | None = None
    sampling_sets: SamplingSets | None = None
    top_log_probs: TopLogProbs | None = None

    def __post_init__(self) -> None:
        for name in ("mask", "rollout_log_probs", "weight_versions", "routes", "sampling_sets", "top_log_probs"):
            values = getattr(self, name)
            if values is not None and len(values) != len(self.token_ids):
                raise TimError(f"{name} has {len(values)} entries for {len(self.token_ids)} token ids")
        if len(self.mask) and self.mask[0]:
            raise TimError("mask[0] is 1, but the first token has no context to be sampled from: include the prompt")

    def __len__(self) -> int:
        return len(self.token_ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trajectory) and all(map(_same, self._columns(), other._columns()))

    def _columns(self) -> list[Any]:
        return [getattr(self, field.name) for field in fields(self)]

    def truncated(self, length: int) -> "Trajectory":
        """Returns the first `length` tokens, with all that belongs to them."""
        columns: list[Any] = [None if values is None else values[:length] for values in self._columns()]
        return Trajectory(*columns)

    def continued(self, later: "Trajectory") -> "Trajectory":
        """Returns this rollout joined with `later`, whose prompt starts with it: a resumption, or a further turn.

        Each part keeps the log-probs, routes, sets and weight versions with which it was generated.
        """
        cut = len(self)
        for index, token in enumerate(self.token_ids):
            if index >= len(later) or later.token_ids[index] != token or later.mask[index]:
                raise TimError(f"the continuation's prompt does not start with this trajectory: see index {index}")
        for name in ("weight_versions", "routes", "sampling_sets", "top_log_probs"):
            if (getattr(self, name) is None) != (getattr(later, name) is None):
                raise TimError(f"only one part of a continued trajectory has {name}; record them for both")
        joined = Trajectory(
            list(later.token_ids),
            [*self.mask, *later.mask[cut:]],
            [*self.rollout_log_probs, *later.rollout_log_probs[cut:]],
        )
        if self.weight_versions is not None and later.weight_versions is not None:
            joined.weight_versions = [*self.weight_versions, *later.weight_versions[cut:]]
        if self.routes is not None and later.routes is not None:
            joined.routes = merge_routes(self.routes, later.routes)
        if self.sampling_sets is not None and later.sampling_sets is not None:
            joined.sampling_sets = SamplingSets.cat([self.sampling_sets, later.sampling_sets[cut:]])
        if self.top_log_probs is not None and later.top_log_probs is not None:
            joined.top_log_probs = TopLogProbs.cat([self.top_log_probs, later.top_log_probs[cut:]])
        return joined


def _same(left: object, right: object) -> bool:
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        return left.equal(right)
    return not isinstance(left, Tensor) and not isinstance(right, Tensor) and left == right
