"""Hugging Face models in this process, as the two sides of a live diagnosis."""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from tim_plugin.align.head import fp32_linear
from tim_plugin.align.routing import replay_routes
from tim_plugin.doctor.live import in_engine
from tim_plugin.doctor.live.in_trainer import RankScorer
from tim_plugin.doctor.live.sides import SCORED_BLOCK, EngineAnswer, Job, Line, Scores, TraceRequest
from tim_plugin.doctor.rescore.scorer import token_log_probs
from tim_plugin.engine.sampler import Sampling
from tim_plugin.engine.scheduler import Request, Scheduler
from tim_plugin.errors import TimError
from tim_plugin.hf.dropout import without_dropout
from tim_plugin.hf.precision import fast_matmul
from tim_plugin.hf.settings import Settings
from tim_plugin.hf.structure import find_head, inside_fsdp
from tim_plugin.hf.types import Model


def project(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Projects with the weight in the type that the model computes in, which is that of `hidden`."""
    operands = (None if tensor is None else tensor.detach().to(hidden.dtype) for tensor in (weight, bias))
    return fp32_linear(hidden.to(weight.device), *operands).float().cpu()  # type: ignore[arg-type]


def plain_head(model: Model) -> nn.Linear:
    head = inside_fsdp(find_head(model))
    if not isinstance(head, nn.Linear):
        raise TimError(f"the head is a {type(head).__name__}, not a plain matrix")
    return head


def _token_log_probs(logits: Tensor, ids: Tensor, temperature: float) -> Tensor:
    targets = ids[1:].to(logits.device)
    blocks = zip(logits[: len(targets)].split(SCORED_BLOCK), targets.split(SCORED_BLOCK), strict=True)
    chosen = torch.cat([token_log_probs(values.float() / temperature, part) for values, part in blocks])
    return nn.functional.pad(chosen, (1, 0)).cpu()


class ModelEngine:
    """The built-in engine."""

    temperature = 1.0
    is_idle = True

    def __init__(self, model: Model) -> None:
        self.model = model

    def awake(self) -> AbstractContextManager[object]:
        return nullcontext()

    def settings(self) -> Settings:
        return self._ask("settings")[0]

    @torch.no_grad()
    def prefill(self, watch: TraceRequest, seconds: float = 0) -> EngineAnswer:
        ids = torch.tensor(watch.ids, device=self.model.device)
        positions = torch.arange(len(ids), device=ids.device)[None]

        def forward() -> Tensor:
            with fast_matmul(self.model):
                return self.model(input_ids=ids[None], position_ids=positions, use_cache=False).logits[0]

        logits, trace = in_engine.traced(self._ask, watch, forward)
        return EngineAnswer(watch.ids, _token_log_probs(logits, ids, 1.0).tolist(), trace)

    def decode(self, watch: TraceRequest, tokens: int, seconds: float = 0) -> EngineAnswer:
        request = Request(watch.ids, tokens, Sampling(), seed=0)
        _, trace = in_engine.traced(self._ask, watch, lambda: Scheduler(self.model).run([request]))
        row = request.trajectory()
        return EngineAnswer(list(row.token_ids), list(row.rollout_log_probs), trace)

    def _ask(self, request: object) -> list[Any]:
        return in_engine.read_answers([in_engine.answer(self.model, json.dumps(request))])


class ModelTrainer:
    """A model that scores padded batches."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._scorer = RankScorer([model], self.forward, torch.arange)

    def settings(self) -> Settings:
        return self._scorer.settings()

    def run(self, job: Job, seconds: float = 0) -> Scores:
        with without_dropout(self.model):
            return self._scorer.run(job)

    def project(self, hidden: Tensor, seconds: float = 0) -> Tensor:
        head = plain_head(self.model)
        return project(hidden, head.weight, head.bias)

    def forward(self, lines: Sequence[Line], job: Job) -> list[Tensor]:
        def padded(rows: list[Tensor], filler: int = 0) -> Tensor:
            return pad_sequence(rows, True, filler).to(self.model.device)

        ids = [line.ids for line in lines]
        routes = [line.routes for line in lines if line.routes is not None]
        mask = padded([*map(torch.ones_like, ids)])
        with fast_matmul(self.model), replay_routes(self.model, padded(routes, -1)) if routes else nullcontext():
            logits = self.model(input_ids=padded(ids), attention_mask=mask, use_cache=False).logits
        return [_token_log_probs(values, row, job.temperature) for values, row in zip(logits, ids, strict=True)]
