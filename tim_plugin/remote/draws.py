"""What vLLM or SGLang says of each draw, as sampling sets and top log-probs. No I/O happens here.

`ids` and `values` are always the engine's likeliest tokens and their log-probs, [sampled tokens, width], best first.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tim_plugin.data.batch import FLOOR
from tim_plugin.data.sampling_sets import SamplingSets
from tim_plugin.data.top_log_probs import TopLogProbs
from tim_plugin.engine.sampler import Sampling
from tim_plugin.errors import TimError


class Recording(NamedTuple):
    """What to ask an engine for: the kept `sets`, and how many `top` log-probs. `native`: it has its own sets.

    `exact`: its log-probs are over the kept tokens already, and no bit of them may change.
    """

    sets: bool = False
    top: int = 0
    native: bool = False
    exact: bool = False

    @property
    def is_on(self) -> bool:
        return self.sets or self.top > 0

    def derives_sets(self, sampling: Sampling) -> bool:
        """Without top-k a set has no bound, and no number of top log-probs is sure to hold it."""
        return self.sets and not self.native and sampling.truncates and sampling.top_k > 0

    def width(self, sampling: Sampling, keeps_ties: bool = False) -> int:
        """Returns how many top log-probs to ask for. vLLM also keeps the tokens that tie with the kth."""
        spare = sampling.top_k // 4 + 8 if keeps_ties or self.exact else 0
        return max(self.top, sampling.top_k + spare if self.derives_sets(sampling) else 0)


class SamplerOutput(NamedTuple):
    """The sampled tokens, their log-probs, and what else is known of each draw."""

    tokens: Tensor
    log_probs: Tensor
    ids: Tensor
    values: Tensor
    sets: SamplingSets | None = None

    def top(self, count: int) -> TopLogProbs:
        return TopLogProbs.from_dense(self.ids[:, :count], self.values[:, :count])

    def over_possible(self, is_exact: bool = False) -> "SamplerOutput":
        """This is for log-probs from after top-k and top-p, as vLLM's: the set is the tokens that still have one."""
        draws = self._over(self.values > FLOOR)
        return self._replace(sets=draws.sets) if is_exact else draws

    def over_nucleus(self, sampling: Sampling) -> "SamplerOutput":
        """This is for log-probs from before top-k and top-p, as SGLang's, whose top-p counts probabilities that top-k
        has not rescaled.
        """
        probs = self.values.exp()
        within = torch.arange(probs.shape[1]) < sampling.top_k
        return self._over(within & (probs.cumsum(-1) - probs <= sampling.top_p))

    def over_given(self, kept: Sequence[Sequence[int]], log_probs: Tensor) -> "SamplerOutput":
        """Uses the engine's own sets, and its log-probs over them."""
        if len(kept) != len(self.tokens):
            raise TimError(f"the engine returned {len(kept)} sampling sets for {len(self.tokens)} tokens")
        sets = SamplingSets.from_lists(kept)
        rows = torch.arange(len(kept)) << 32
        inside = torch.isin(rows[:, None] + self.ids, rows.repeat_interleave(sets.sizes) + sets.ids)
        values = (self.values + (log_probs - self.log_probs)[:, None]).where(inside, -torch.inf)
        return SamplerOutput(self.tokens, log_probs, self.ids, values, sets)

    def _over(self, kept: Tensor) -> "SamplerOutput":
        """A tie at the edge may put the sampled token outside `kept`. It joins the set, as in SGLang's own record."""
        is_sampled = self.ids == self.tokens[:, None]
        kept = torch.cat([kept | is_sampled, ~is_sampled.any(-1, keepdim=True)], 1)
        ids = torch.cat([self.ids, self.tokens[:, None]], 1)
        values = torch.cat([self.values, self.log_probs[:, None]], 1).where(kept, -torch.inf)
        total = values.logsumexp(-1, keepdim=True)
        sets = SamplingSets(ids[kept].int(), kept.sum(-1, dtype=torch.int32))
        return SamplerOutput(self.tokens, self.log_probs - total[:, 0], self.ids, (values - total)[:, :-1], sets)
