"""Draws one token for each row, and reports its log-prob under the distribution it was drawn from."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tim_plugin.align.sampling_sets import tempered, truncate
from tim_plugin.errors import TimError


@dataclass(frozen=True)
class Sampling:
    """Temperature 0 is greedy. `top_k` of 0 or less keeps every token."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise TimError(f"temperature is {self.temperature}; expected a finite number, at least 0")
        if not 0 < self.top_p <= 1:
            raise TimError(f"top_p is {self.top_p}; expected a number above 0, at most 1")

    def log_probs(self, logits: Tensor) -> Tensor:
        """After temperature, top-k and top-p, like vLLM's `processed_logprobs`. Greedy reports the plain ones."""
        if self.temperature == 0:
            return logits.float().log_softmax(-1)
        return truncate(tempered(logits, self.temperature), self.top_p, self.top_k).log_softmax(-1)

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and (self.top_p < 1 or self.top_k > 0)

    def draw(self, logits: Tensor, uniforms: list[float]) -> tuple[list[int], list[float]]:
        """A token and its log-prob for each row of `logits`, by inverting the CDF at that row's uniform number."""
        return self.draw_from(self.log_probs(logits), uniforms)

    def draw_from(self, log_probs: Tensor, uniforms: list[float]) -> tuple[list[int], list[float]]:
        """`draw`, given the result of `log_probs`."""
        if log_probs.isnan().any():
            raise TimError("the model's logits are NaN or infinite: its weights have diverged or overflow this dtype")
        if self.temperature == 0:
            tokens = log_probs.argmax(-1, keepdim=True)
        else:
            cdf = log_probs.exp().cumsum(-1, dtype=torch.float64)
            # In (0, total], so that a token of probability 0 is never hit.
            tokens = torch.searchsorted(cdf, (1 - cdf.new_tensor(uniforms)[:, None]) * cdf[:, -1:])
        return tokens[:, 0].tolist(), log_probs.gather(-1, tokens)[:, 0].tolist()
