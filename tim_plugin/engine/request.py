"""One completion, as it moves through the engine."""

import random
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tim_plugin.data.routes import pad_routes
from tim_plugin.data.sampling_sets import SamplingSets
from tim_plugin.data.trajectory import Trajectory
from tim_plugin.engine.sampler import Sampling


@dataclass(eq=False)
class Request:
    """One completion. Its random numbers come from its own seed, whatever it is batched with."""

    prompt_ids: list[int]
    max_new_tokens: int
    sampling: Sampling
    seed: int | str
    stop_ids: Collection[int] = ()
    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.random = random.Random(self.seed)
        self.argmax_ids: list[int] = []  # the likeliest token at each step
        self.blocks: list[int] = []
        self.cached = 0  # how many tokens have their keys and values in `blocks`
        self.route_parts: list[Tensor] = []
        self.kept_ids: list[Tensor] = []

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + len(self.token_ids)

    def ids(self, start: int, end: int) -> list[int]:
        """A range of the prompt followed by the sampled tokens."""
        prompt = len(self.prompt_ids)
        return self.prompt_ids[start:end] + self.token_ids[max(start - prompt, 0) : max(end - prompt, 0)]

    @property
    def routed(self) -> int:
        """How many tokens have routes. A resumed request keeps those with which it was generated."""
        return sum(map(len, self.route_parts))

    @property
    def routes(self) -> Tensor | None:
        """[prompt + sampled tokens, MoE layers, top-k], once it has ended. The last token has no route."""
        if not self.route_parts:
            return None
        return pad_routes(torch.cat(self.route_parts), self.length)

    @property
    def sampling_sets(self) -> SamplingSets | None:
        """One for each token, prompt included, if recorded."""
        if not self.kept_ids:
            return None
        sizes = [0] * len(self.prompt_ids) + [len(ids) for ids in self.kept_ids]
        return SamplingSets(torch.cat(self.kept_ids), torch.tensor(sizes, dtype=torch.int32))

    def trajectory(self) -> Trajectory:
        return Trajectory(
            token_ids=self.prompt_ids + self.token_ids,
            mask=[0] * len(self.prompt_ids) + [1] * len(self.token_ids),
            rollout_log_probs=[0.0] * len(self.prompt_ids) + self.log_probs,
            routes=self.routes,
            sampling_sets=self.sampling_sets,
        )

    @property
    def finished(self) -> bool:
        return len(self.token_ids) >= self.max_new_tokens or any(last in self.stop_ids for last in self.token_ids[-1:])
