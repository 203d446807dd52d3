"""One completion, as it moves through the engine."""

import random
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tim_plugin.data.routes import pad_routes
from tim_plugin.data.sampling_sets import SamplingSets
from tim_plugin.data.top_log_probs import TopLogProbs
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
        self.top: list[tuple[Tensor, Tensor]] = []  # the likeliest ids at each step, and their log-probs

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + len(self.token_ids)

    def ids(self, start: int, end: int) -> list[int]:
        """Returns a range of the prompt followed by the sampled tokens."""
        prompt = len(self.prompt_ids)
        return self.prompt_ids[start:end] + self.token_ids[max(start - prompt, 0) : max(end - prompt, 0)]

    @property
    def routed(self) -> int:
        """Returns how many tokens have routes. A resumed request keeps those with which it was generated."""
        return sum(map(len, self.route_parts))

    @property
    def routes(self) -> Tensor | None:
        """Returns the routes as [prompt + sampled tokens, MoE layers, top-k], once the request has ended.

        The last token has no route.
        """
        if not self.route_parts:
            return None
        return pad_routes(torch.cat(self.route_parts), self.length)

    @property
    def sampling_sets(self) -> SamplingSets | None:
        """Returns one for each token, prompt included, if recorded."""
        if not self.kept_ids:
            return None
        sizes = [0] * len(self.prompt_ids) + [len(ids) for ids in self.kept_ids]
        return SamplingSets(torch.cat(self.kept_ids), torch.tensor(sizes, dtype=torch.int32))

    @property
    def top_log_probs(self) -> TopLogProbs | None:
        """Returns them for each token, prompt included, if recorded."""
        if not self.top:
            return None
        ids, log_probs = map(torch.stack, zip(*self.top, strict=True))
        return TopLogProbs.cat([TopLogProbs.none(len(self.prompt_ids)), TopLogProbs.from_dense(ids, log_probs)])

    def trajectory(self) -> Trajectory:
        return Trajectory(
            token_ids=self.prompt_ids + self.token_ids,
            mask=[0] * len(self.prompt_ids) + [1] * len(self.token_ids),
            rollout_log_probs=[0.0] * len(self.prompt_ids) + self.log_probs,
            routes=self.routes,
            sampling_sets=self.sampling_sets,
            top_log_probs=self.top_log_probs,
        )

    @property
    def finished(self) -> bool:
        return len(self.token_ids) >= self.max_new_tokens or any(last in self.stop_ids for last in self.token_ids[-1:])
