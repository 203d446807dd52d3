"""Continuous batching: decides which tokens of which requests each step runs, and samples from the result."""

from collections import deque
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from tim_plugin.data.sampling_sets import SamplingSets
from tim_plugin.engine.blocks import BLOCK, Blocks
from tim_plugin.engine.padded import PaddedRunner
from tim_plugin.engine.request import Request
from tim_plugin.engine.runner import RequestChunk, Runner, affordable_tokens, can_page
from tim_plugin.engine.sampler import Sampling
from tim_plugin.errors import TimError
from tim_plugin.exact.model import kernels_of
from tim_plugin.hf.dropout import without_dropout
from tim_plugin.hf.loading import require_transformers
from tim_plugin.hf.types import Model

__all__ = ["Request", "Scheduler"]


class Scheduler:
    """Runs up to `max_batch` requests and `max_step_tokens` tokens a step, on a KV cache of `cache_tokens`.

    `routing_replay` records each request's `routes`, and `sampling_replay` its `sampling_sets`. `top_log_probs` is
    how many of the likeliest tokens to record at each step. `stages` splits the model's layers over devices.
    Call `abort` before changing the weights: nothing that is cached outlives it.
    """

    def __init__(
        self,
        model: Model,
        max_batch: int = 256,
        *,
        routing_replay: bool = False,
        sampling_replay: bool = False,
        top_log_probs: int = 0,
        max_step_tokens: int = 2048,
        cache_tokens: int | None = None,
        share_prefixes: bool = True,
        stages: Sequence[str | torch.device] = (),
    ) -> None:
        if min(max_batch, max_step_tokens) < 1 or (cache_tokens is not None and cache_tokens < BLOCK):
            raise TimError(f"max_batch and max_step_tokens must be at least 1, and cache_tokens at least {BLOCK}")
        if top_log_probs < 0:
            raise TimError(f"top_log_probs is {top_log_probs}; expected a number of tokens, or 0 for none")
        require_transformers()
        self.model = model
        self.max_batch = max_batch
        self.max_step_tokens = max_step_tokens
        self.records_sets = sampling_replay
        self.records_top = top_log_probs
        self.context_length: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.preemptions = self.computed_tokens = 0
        self.runner: Runner | PaddedRunner
        if can_page(model):
            self.blocks = Blocks((cache_tokens or affordable_tokens(model, stages)) // BLOCK, share_prefixes)
            self.runner = Runner(model, self.blocks, routing_replay, stages)
            # So that the oldest request always fits once the others have made way.
            room = self.blocks.capacity * BLOCK
            self.context_length = min(self.context_length or room, room)
        elif len(stages) > 1 or cache_tokens:
            raise TimError(
                f"{model.config.model_type} runs on its own KV cache, so it supports neither stages nor cache_tokens"
            )
        else:
            self.runner = PaddedRunner(model, routing_replay)

    def add(self, request: Request) -> None:
        """Queue a request, or resume an aborted one. It ends early where the context does."""
        prompt = request.prompt_ids
        vocabulary = self.model.get_input_embeddings().num_embeddings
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
        if request.finished or request.blocks:
            raise TimError("this request has finished, or is still running; only an aborted one can be added again")
        self.waiting.append(request)

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def abort(self, requests: Collection[Request] | None = None) -> list[Request]:
        """Give up on these requests, or on all. They keep the tokens sampled so far."""
        aborted = [request for request in (*self.running, *self.waiting) if requests is None or request in requests]
        self._remove(aborted)
        return aborted

    def run(self, requests: Sequence[Request]) -> None:
        """Add these requests, and step until none is left, without dropout."""
        for added, request in enumerate(requests):
            try:
                self.add(request)
            except TimError:
                self.abort(requests[:added])  # or the next run would sample them too
                raise
        with without_dropout(self.model):
            while self.busy:
                self.step()

    @torch.no_grad()
    def step(self) -> list[Request]:
        """Sample one token for each running request that is past its prompt, and return those that finished."""
        if not self.busy:
            return []
        if isinstance(self.runner, Runner):
            chunks = self._schedule()
            self.computed_tokens += sum(chunk.end - chunk.start for chunk in chunks)
            ready, logits = self.runner.run(chunks)
        else:
            if not self.running:
                self.running = [self.waiting.popleft() for _ in range(min(self.max_batch, len(self.waiting)))]
            ready = self.running
            logits = self.runner.run(self.running)
        for sampling in {request.sampling for request in ready}:
            rows = [row for row, request in enumerate(ready) if request.sampling == sampling]
            self._sample(sampling, [ready[row] for row in rows], logits if len(rows) == len(ready) else logits[rows])
        finished = [request for request in (*self.running, *self.waiting) if request.finished]
        self._remove(finished)
        return finished

    def _schedule(self) -> list[RequestChunk]:
        """The oldest request goes first.

        Blocks are taken only as tokens need them, and the youngest request gives way.
        """
        chunks: list[RequestChunk] = []
        budget = self.max_step_tokens
        preemptions = self.preemptions
        while budget:
            if len(chunks) == len(self.running) and (self.preemptions > preemptions or not self._admit()):
                break
            request = self.running[len(chunks)]
            chunk = RequestChunk(request, request.cached, min(request.length, request.cached + budget))
            if self.blocks.extend(request, chunk.end):
                chunks.append(chunk)
                budget -= chunk.end - chunk.start
            else:
                self.runner.release(self.running[-1:])
                self.waiting.appendleft(self.running.pop())
                self.preemptions += 1
        return chunks

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self.max_batch or not self.blocks.admit(self.waiting[0]):
            return False
        self.running.append(self.waiting.popleft())
        return True

    def _remove(self, requests: list[Request]) -> None:
        if requests:
            gone = set(requests)
            self.running = [request for request in self.running if request not in gone]
            self.waiting = deque(request for request in self.waiting if request not in gone)
            self.runner.release(requests)

    def _sample(self, sampling: Sampling, requests: list[Request], logits: Tensor) -> None:
        with kernels_of(self.model):
            log_probs = sampling.log_probs(logits)
            drawn = sampling.draw_from(log_probs, [request.random.random() for request in requests])
        for request, token, log_prob, argmax in zip(requests, *drawn, log_probs.max(-1)[1].tolist(), strict=True):
            request.token_ids.append(token)
            request.log_probs.append(log_prob)
            request.argmax_ids.append(argmax)
        if self.records_top:
            values, tokens = log_probs.topk(min(self.records_top, log_probs.shape[-1]))
            for request, ids, row in zip(requests, tokens.cpu(), values.cpu(), strict=True):
                request.top.append((ids, row))
        if self.records_sets:
            whole = not sampling.truncates
            if whole:
                sets = SamplingSets.whole(len(requests))
            else:
                sets = SamplingSets.from_mask(log_probs > -torch.inf)
            for request, ids in zip(requests, sets.ids.cpu().split(sets.sizes.tolist()), strict=True):
                request.kept_ids.append(ids)
