"""For models that cannot use the paged cache: one left-padded batch at a time, on the model's own cache."""

import inspect
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from tim_plugin.align.routing import record_routes
from tim_plugin.engine.request import Request
from tim_plugin.errors import TimError
from tim_plugin.hf.precision import fast_matmul
from tim_plugin.hf.structure import whole_models
from tim_plugin.hf.types import Model


class PaddedRunner:
    def __init__(self, model: Model, routing_replay: bool) -> None:
        self.model = model
        self._recorder = record_routes(model) if routing_replay else None
        self._requests: list[Request] = []
        self._cache: Any = None
        self._mask = torch.empty(0)
        accepts_last_only = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._last_only = {"logits_to_keep": 1} if accepts_last_only else {}
        parameters = inspect.signature([*whole_models(model), model][0].forward).parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"

    def run(self, requests: list[Request]) -> Tensor:
        """Returns the logits after each request's last token. The first call of a batch runs the whole prompts."""
        if self._requests:
            self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
            ids = self._tensor([request.token_ids[-1:] for request in requests])
        else:
            width = max(request.length for request in requests)
            self._mask = self._tensor([[0] * (width - request.length) + [1] * request.length for request in requests])
            ids = self._tensor(
                [[0] * (width - request.length) + request.ids(0, request.length) for request in requests]
            )
        with fast_matmul(self.model), self._recorder or nullcontext():
            output = self.model(
                input_ids=ids,
                attention_mask=self._mask,
                position_ids=(self._mask.cumsum(-1) - 1).clamp(min=0)[:, -ids.shape[1] :],
                use_cache=True,
                **{self._cache_name: self._cache},
                **self._last_only,
            )
        if self._recorder:
            routes = self._recorder.routes.to(self._recorder.layout.dtype).cpu()
            for request, row in zip(requests, routes, strict=True):
                request.route_parts.append(row if self._requests else row[request.routed - request.length :])
        self._cache = self._continued(getattr(output, self._cache_name, None))
        self._requests = list(requests)
        return output.logits[:, -1]

    def _continued(self, cache: Any) -> Any:
        """A model's **kwargs swallow a cache under the wrong name. It would then see each token without the others."""
        is_another = self._cache is not None and cache is not self._cache
        if cache is None or (is_another and cache.get_seq_length() != self._mask.shape[1]):
            raise TimError(
                f"{type(self.model).__name__} does not continue from the cache that it is given as "
                f"{self._cache_name}=, so the built-in engine cannot decode with it. Sample with vLLM or SGLang"
            )
        return cache

    def release(self, requests: list[Request]) -> None:
        rows = [row for row, request in enumerate(self._requests) if request not in requests]
        if not rows:
            self._cache = None
        elif len(rows) < len(self._requests):
            self._mask = self._mask[rows]
            self._cache.reorder_cache(self._tensor(rows))
        self._requests = [self._requests[row] for row in rows]

    def free_memory(self) -> None:
        """The cache ends with its batch."""

    def _tensor(self, values: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, device=self.model.device)
