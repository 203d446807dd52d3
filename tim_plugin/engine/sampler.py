"""Draws one token for each row, and reports its log-prob under the distribution it was drawn from."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tim_plugin.data.sampling_sets import tempered, truncate
from tim_plugin.errors import TimError

# Near the square root of a large vocabulary, so that both searches in `_invert` are short.
_BLOCK = 256
# A smaller temperature or top_p is no greedier, and would give NaN in float32.
_TINY = 1e-30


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
        """Returns the log-probs after temperature, top-k and top-p, like vLLM's `processed_logprobs`.

        Greedy reports the plain ones.
        """
        if self.temperature == 0:
            return logits.float().log_softmax(-1)
        scaled = tempered(logits, max(self.temperature, _TINY))
        return truncate(scaled, max(self.top_p, _TINY), self.top_k).log_softmax(-1)

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and (self.top_p < 1 or self.top_k > 0)

    def draw(self, logits: Tensor, uniforms: list[float]) -> tuple[list[int], list[float]]:
        """Returns a token and its log-prob for each row of `logits`, by inverting the CDF at that row's uniform
        number.
        """
        return self.draw_from(self.log_probs(logits), uniforms)

    def draw_from(self, log_probs: Tensor, uniforms: list[float]) -> tuple[list[int], list[float]]:
        """Does what `draw` does, given the result of `log_probs`."""
        # A NaN or an infinite logit makes its whole row NaN.
        if log_probs[:, 0].isnan().any():
            raise TimError("the model's logits are NaN or infinite: its weights have diverged or overflow this dtype")
        if self.temperature == 0:
            tokens = log_probs.argmax(-1, keepdim=True)
        else:
            tokens = _invert(log_probs, uniforms)
        return tokens[:, 0].tolist(), log_probs.gather(-1, tokens)[:, 0].tolist()


def _invert(log_probs: Tensor, uniforms: list[float]) -> Tensor:
    """Finds first the block of the vocabulary, then the token in it: a whole float64 CDF costs a fifth of a decode
    step.
    """
    blocks = torch.nn.functional.pad(log_probs, (0, -log_probs.shape[1] % _BLOCK), value=-math.inf)
    blocks = blocks.exp_().unflatten(1, (-1, _BLOCK))
    cdf = torch.nn.functional.pad(blocks.sum(-1).cumsum(-1, dtype=torch.float64), (1, 0))
    # In (0, total], so that a token of probability 0 is never hit.
    target = (1 - cdf.new_tensor(uniforms)[:, None]) * cdf[:, -1:]
    block = torch.searchsorted(cdf, target) - 1
    low = cdf.gather(1, block)
    high = cdf.gather(1, block + 1)
    inner = blocks.take_along_dim(block[..., None], 1)[:, 0].cumsum(-1, dtype=torch.float64)
    return block * _BLOCK + torch.searchsorted(inner, (target - low) / (high - low) * inner[:, -1:])
