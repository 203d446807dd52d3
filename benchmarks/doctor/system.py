"""A sampler with a KV cache and a teacher-forced trainer, with places where a fault can be built in.

They share no code with the doctor's rescoring. Every log-prob comes out of a forward pass of the faulty system.
"""

import copy
import random
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.generation import TopKLogitsWarper, TopPLogitsWarper

from benchmarks.doctor.models import UPDATES, Checkpoints, decode, encode
from tim_plugin import Trajectory, record_routes, replay_routes
from tim_plugin.data.capture import capture_record
from tim_plugin.hf.precision import fast_matmul
from tim_plugin.hf.types import Model

_TOOL_TOKENS, _PACK = 4, 4


@dataclass
class Side:
    """`edits` change the model. `processors` take the logits, the ids so far and where this turn starts."""

    dtype: torch.dtype = torch.bfloat16
    version: int = UPDATES
    temperature: float | None = None
    edits: list[Callable[[Model], object]] = field(default_factory=list)
    processors: list[Callable[[Tensor, Tensor, int], Tensor]] = field(default_factory=list)
    shift: int = 0

    def load(self, checkpoints: Checkpoints, version: int | None = None) -> Model:
        model = copy.deepcopy(checkpoints.versions[self.version if version is None else version])
        for edit in self.edits:
            edit(model)
        for weight in model.parameters():  # rotary frequencies stay in float32, as from_pretrained leaves them
            weight.data = weight.data.to(self.dtype)
        return model


@dataclass
class System:
    """With the defaults, both sides are healthy. `configured` is what the run believes, and the capture says."""

    checkpoints: Checkpoints
    rng: random.Random
    rows: int = 16
    tokens: int = 32
    turns: int = 1
    prompt_lengths: tuple[int, int] = (10, 24)
    configured: dict[str, Any] = field(default_factory=lambda: {"temperature": 1.0, "top_p": 1.0, "top_k": 0})
    engine: Side = field(default_factory=Side)
    trainer: Side = field(default_factory=Side)
    # The engine.
    truncation: dict[str, Any] = field(default_factory=dict)
    reports_raw: bool = False
    replica_version: int | None = None  # that of a second replica, which serves half the rows
    declares_versions: bool = False
    cache_version: int | None = None
    cache_hits: float = 1.0
    cache_dtype: torch.dtype | None = None
    decode_offset: int = 0
    adds_start: bool = False
    adds_separator: bool = False
    drops_token: bool = False  # from the middle of the prompt
    returns_log_probs: int | None = None
    records_routes: bool = False
    # The trainer.
    replays_routes: bool = False
    route_shift: int = 0
    replays_sets: bool = False
    softmax_dtype: torch.dtype = torch.float32
    reencodes: bool = False
    packs: bool = False
    leaks: bool = False
    names_packs: bool = True
    first_position: int = 0

    @torch.no_grad()
    def run(self) -> list[dict[str, Any]]:
        """The lines of a capture of one step."""
        torch.manual_seed(self.rng.getrandbits(32))
        start, passage = self.checkpoints.start, self.checkpoints.passage
        prompts = [[start, *passage(self.rng, self.rng.randint(*self.prompt_lengths))] for _ in range(self.rows)]
        if self.replica_version is None:
            samples = self._sample(prompts, self.engine.version)
        else:
            samples = self._sample(prompts[::2], self.engine.version) + self._sample(
                prompts[1::2], self.replica_version
            )
            self.rng.shuffle(samples)
        trajectories = [self._received(trajectory) for trajectory, _ in samples]
        scores = self._score(trajectories, [kept for _, kept in samples])
        return [
            capture_record(
                trajectory,
                values,
                step=UPDATES + 1,
                trainer_version=UPDATES,
                advantage=self.rng.gauss(0, 1),
                pack=index // _PACK if self.packs and self.names_packs else None,
                **self.configured,
            )
            for index, (trajectory, values) in enumerate(zip(trajectories, scores, strict=True))
        ]

    def _sample(self, prompts: list[list[int]], version: int) -> list[tuple[Trajectory, Tensor]]:
        """Each trajectory, and which tokens the sampler kept at each of its positions."""
        model = self.engine.load(self.checkpoints, version)
        seen = [[self.checkpoints.start] * self.adds_start + prompt for prompt in prompts]
        width = max(map(len, seen))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in seen])
        attended = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in seen])
        shown = torch.tensor([[False] * (width - len(prompt)) + [True] * len(prompt) for prompt in prompts])
        if self.drops_token:
            attended[range(len(seen)), [width - len(prompt) // 2 for prompt in seen]] = 0
        cache, routes = _cache(self.cache_dtype), []

        def feed(model: Model, cache: DynamicCache, start: int, end: int) -> Tensor:
            positions = (attended.cumsum(1) - 1).clamp(min=0)[:, start:end] + self.decode_offset * (start >= width)
            with fast_matmul(model), record_routes(model) if self.records_routes else nullcontext() as recorder:
                inputs = {"attention_mask": attended[:, :end], "position_ids": positions, "past_key_values": cache}
                logits = model(input_ids=ids[:, start:end], logits_to_keep=1, **inputs).logits[:, -1].float()
            routes.extend([recorder.routes] if recorder else [])
            return logits

        feed(model, cache, 0, width - 1)
        if self.cache_version is not None:
            old, hits = _cache(self.cache_dtype), torch.randperm(len(ids))[: int(self.cache_hits * len(ids))]
            feed(self.engine.load(self.checkpoints, self.cache_version), old, 0, width - 1)
            del routes[1:]
            for ours, theirs in zip(cache.layers, old.layers, strict=True):
                ours.keys[hits], ours.values[hits] = theirs.keys[hits], theirs.values[hits]

        sampled, log_probs, kept, fed = [], [], [], width - 1
        for index in range(self.tokens):
            if index and index % (self.tokens // self.turns) == 0:
                tool = [[32] * self.adds_separator + self.checkpoints.passage(self.rng, _TOOL_TOKENS) for _ in prompts]
                flags = [False] * self.adds_separator + [True] * _TOOL_TOKENS
                ids, shown = (
                    torch.cat([ids, torch.tensor(tool)], 1),
                    torch.cat([shown, torch.tensor([flags] * len(ids))], 1),
                )
            attended = torch.nn.functional.pad(attended, (0, ids.shape[1] - attended.shape[1]), value=1)
            raw = logits = feed(model, cache, fed, fed := ids.shape[1])
            for process in self.engine.processors:
                logits = process(logits, ids, ids.shape[1] - index % (self.tokens // self.turns))
            logits = logits / (self.engine.temperature or self.configured["temperature"])
            if top_k := self.truncation.get("top_k"):
                logits = TopKLogitsWarper(top_k)(ids, logits)
            if top_p := self.truncation.get("top_p"):
                logits = TopPLogitsWarper(top_p)(ids, logits)
            tokens = torch.multinomial(logits.softmax(-1), 1)
            log_probs.append((raw if self.reports_raw else logits).log_softmax(-1).gather(1, tokens))
            sampled.append(ids.shape[1])
            kept.append(logits.isfinite())
            ids, shown = torch.cat([ids, tokens], 1), torch.cat([shown, torch.ones_like(tokens, dtype=torch.bool)], 1)

        returned = torch.cat(log_probs, 1).roll(self.engine.shift, 1)[:, : self.returns_log_probs]
        values, mask = torch.zeros(ids.shape), torch.zeros(ids.shape, dtype=torch.long)
        values[:, sampled[: returned.shape[1]]], mask[:, sampled] = returned, 1
        experts = torch.cat([*routes, torch.full_like(routes[0][:, :1], -1)], 1).to(torch.int8) if routes else None
        results = []
        for row, own in enumerate(shown):
            flags = mask[row, own].tolist()
            declared = version if self.declares_versions else UPDATES
            trajectory = Trajectory(ids[row, own].tolist(), flags, values[row, own].tolist())
            trajectory.weight_versions = [declared if flag else None for flag in flags]
            trajectory.routes = None if experts is None else experts[row, own]
            results.append((trajectory, torch.stack(kept, 1)[row]))
        return results

    def _received(self, trajectory: Trajectory) -> Trajectory:
        """An agent loop that returns text has it encoded again, and cuts the log-probs to fit."""
        if not self.reencodes:
            return trajectory
        start = list(trajectory.mask).index(1)
        ids = [*trajectory.token_ids[:start], *encode(decode(list(trajectory.token_ids[start:])))]
        cut = trajectory.truncated(len(ids))
        cut.token_ids = ids[: len(cut)]
        return cut

    def _score(self, trajectories: list[Trajectory], kept: list[Tensor]) -> list[list[float]]:
        model, size = self.trainer.load(self.checkpoints), _PACK if self.packs else 1
        groups = [trajectories[start : start + size] for start in range(0, len(trajectories), size)]

        def packed(column: Callable[[Trajectory], Any], filler: int = 0) -> Tensor:
            rows = [torch.cat([torch.as_tensor(column(each)) for each in group]) for group in groups]
            return torch.nn.utils.rnn.pad_sequence(rows, True, filler)

        ids, positions = packed(lambda each: each.token_ids), packed(lambda each: torch.arange(len(each)))
        owner = (positions == 0).cumsum(1) * (not self.leaks)
        allowed = (owner[:, :, None] == owner[:, None, :]).tril()[:, None]
        blocked = torch.zeros(allowed.shape, dtype=model.dtype).masked_fill(~allowed, torch.finfo(model.dtype).min)
        routes = packed(lambda each: each.routes, -1).roll(self.route_shift, 1) if self.replays_routes else None
        with fast_matmul(model), nullcontext() if routes is None else replay_routes(model, routes):
            # A mask of our own would take the place of a model's sliding window.
            mask = None if getattr(model.config, "sliding_window", None) and not self.packs else blocked
            logits = model(input_ids=ids, position_ids=positions + self.first_position, attention_mask=mask).logits

        results = []
        for index, trajectory in enumerate(trajectories):
            start = sum(map(len, groups[index // size][: index % size]))
            own = logits[index // size, start : start + len(trajectory) - 1].to(self.softmax_dtype)
            tokens, sampled = torch.tensor(trajectory.token_ids), torch.tensor(trajectory.mask[1:]).bool()
            for process in self.trainer.processors:
                own = process(own, tokens, 0)
            own = own / (self.trainer.temperature or self.configured["temperature"])
            if self.replays_sets:
                own[sampled] = own[sampled].masked_fill(~kept[index], -torch.inf)
            scores = own.log_softmax(-1).gather(1, tokens[1:, None])[:, 0].roll(self.trainer.shift)
            results.append([0.0, *scores.tolist()])
        return results


def _cache(dtype: torch.dtype | None) -> DynamicCache:
    cache = DynamicCache()
    if dtype:
        update = cache.update
        cache.update = lambda keys, values, *rest: update(*(x.to(dtype).to(x.dtype) for x in (keys, values)), *rest)
    return cache
