"""Decodes requests in batches, one token a step, on a Hugging Face model's own KV cache."""

import inspect
import random
from collections import deque
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tim_plugin.align.routes import pad_routes
from tim_plugin.align.routing import record_routes
from tim_plugin.align.sampling_sets import SamplingSets
from tim_plugin.engine.precision import fast_matmul
from tim_plugin.engine.sampler import Sampling
from tim_plugin.errors import TimError
from tim_plugin.trajectory import Trajectory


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
        self._routes: list[Tensor] = []
        self._kept_ids: list[Tensor] = []

    @property
    def routes(self) -> Tensor | None:
        """[prompt + sampled tokens, MoE layers, top-k], if recorded. The last token was never fed back: no route."""
        if not self._routes:
            return None
        return pad_routes(torch.cat(self._routes), len(self.prompt_ids) + len(self.token_ids))

    @property
    def sampling_sets(self) -> SamplingSets | None:
        """One for each token, prompt included, if recorded."""
        if not self._kept_ids:
            return None
        sizes = [0] * len(self.prompt_ids) + [len(ids) for ids in self._kept_ids]
        return SamplingSets(torch.cat(self._kept_ids), torch.tensor(sizes, dtype=torch.int32))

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


class Scheduler:
    """Prefills up to `max_batch` waiting requests together, and decodes them to the end before taking more.

    `routing_replay` records each request's `routes`, and `sampling_replay` its `sampling_sets`.
    """

    def __init__(
        self, model: Any, max_batch: int = 256, *, routing_replay: bool = False, sampling_replay: bool = False
    ) -> None:
        self.model = model
        self._recorder = record_routes(model) if routing_replay else None
        self.records_sets = sampling_replay
        self.max_batch = max_batch
        self.context_length: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._cache: Any = None
        self._attention_mask = torch.empty(0)
        accepts_last_only = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._last_only = {"logits_to_keep": 1} if accepts_last_only else {}

    def add(self, request: Request) -> None:
        """Queue a request. It ends early where the model's context does."""
        prompt, vocabulary = request.prompt_ids, self.model.get_input_embeddings().num_embeddings
        if not prompt:
            raise TimError("a prompt is empty; it needs at least one token")
        if min(prompt) < 0 or max(prompt) >= vocabulary:
            raise TimError(f"a prompt holds ids from {min(prompt)} to {max(prompt)}; the model has {vocabulary}")
        if request.max_new_tokens < 1:
            raise TimError(f"max_new_tokens is {request.max_new_tokens}; expected at least 1")
        if self.context_length:
            if len(prompt) >= self.context_length:
                raise TimError(f"a prompt of {len(prompt)} tokens fills the model's context of {self.context_length}")
            request.max_new_tokens = min(request.max_new_tokens, self.context_length - len(prompt))
        self.waiting.append(request)

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def abort(self) -> list[Request]:
        """Give up on every request. They keep the tokens sampled so far."""
        aborted = [*self.running, *self.waiting]
        self.running, self._cache = [], None
        self.waiting.clear()
        return aborted

    @torch.no_grad()
    def step(self) -> list[Request]:
        """Sample one token for each running request, and return the requests that finished."""
        input_ids = self._next_tokens() if self.running else self._admit()
        positions = (self._attention_mask.cumsum(-1) - 1).clamp(min=0)
        with fast_matmul(self.model), self._recorder or nullcontext():
            output = self.model(
                input_ids=input_ids,
                attention_mask=self._attention_mask,
                position_ids=positions[:, -input_ids.shape[1] :],
                past_key_values=self._cache,
                use_cache=True,
                **self._last_only,
            )
        self._cache = output.past_key_values
        if self._recorder:
            routes = self._recorder.routes.to(self._recorder.layout.dtype).cpu()
            for request, rows_routes in zip(self.running, routes, strict=True):
                # A prefill is padded on the left.
                request._routes.append(rows_routes if request._routes else rows_routes[-len(request.prompt_ids) :])
        for sampling in {request.sampling for request in self.running}:
            rows = [row for row, request in enumerate(self.running) if request.sampling == sampling]
            self._sample(sampling, [self.running[row] for row in rows], output.logits[rows, -1])
        return self._retire()

    def _sample(self, sampling: Sampling, requests: list[Request], logits: Tensor) -> None:
        log_probs = sampling.log_probs(logits)
        drawn = sampling.draw_from(log_probs, [request.random.random() for request in requests])
        for request, token, log_prob, argmax in zip(requests, *drawn, log_probs.max(-1)[1].tolist(), strict=True):
            request.token_ids.append(token)
            request.log_probs.append(log_prob)
            request.argmax_ids.append(argmax)
        if self.records_sets:
            whole = not sampling.truncates
            sets = SamplingSets.whole(len(requests)) if whole else SamplingSets.from_mask(log_probs > -torch.inf)
            for request, ids in zip(requests, sets.ids.cpu().split(sets.sizes.tolist()), strict=True):
                request._kept_ids.append(ids)

    def _admit(self) -> Tensor:
        self.running = [self.waiting.popleft() for _ in range(min(self.max_batch, len(self.waiting)))]
        prompts = [request.prompt_ids for request in self.running]
        width = max(map(len, prompts))
        self._attention_mask = self._tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts])
        return self._tensor([[0] * (width - len(ids)) + ids for ids in prompts])

    def _next_tokens(self) -> Tensor:
        self._attention_mask = torch.nn.functional.pad(self._attention_mask, (0, 1), value=1)
        return self._tensor([request.token_ids[-1:] for request in self.running])

    def _retire(self) -> list[Request]:
        finished = [request for request in self.running if request.finished]
        if len(finished) == len(self.running):
            self.running, self._cache = [], None
        elif finished:
            rows = [row for row, request in enumerate(self.running) if not request.finished]
            self.running = [self.running[row] for row in rows]
            self._attention_mask = self._attention_mask[rows]
            self._cache.reorder_cache(self._tensor(rows))
        return finished

    def _tensor(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, device=self.model.device)


def stop_ids(*configs: Any) -> frozenset[int]:
    """The end-of-sequence ids named by any of a model's configs."""
    found: set[int] = set()
    for config in configs:
        ids = getattr(config, "eos_token_id", None)
        found.update([] if ids is None else [ids] if isinstance(ids, int) else ids)
    return frozenset(found)
