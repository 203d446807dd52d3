"""After a hit in the prefix cache, the engine prefills the rest of the prompt without the cached tokens."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tim_plugin.data.findings import Side
from tim_plugin.doctor.cause import Cause
from tim_plugin.doctor.rescore.changes import Change, Description, Pass
from tim_plugin.doctor.rescore.edits import edited_attention
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.scorer import Scorer
from tim_plugin.doctor.rows import Array

NAME = "ignored_prefix_cache"
_FIX = (
    "The engine's prefill has to read the cached keys, and continue its position ids after them. Try another "
    "attention backend, or turn the cache off: actor_rollout_ref.rollout.enable_prefix_caching=false."
)
_BLOCKS = (16, 32, 64, 128, 256)


@dataclass(frozen=True)
class TailAlone(Change):
    """The prompt's tokens after its last whole `block` see only each other, and count from 0 if it `renumbers`."""

    block: int
    renumbers: bool
    per_row = True  # those that hit the cache

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        prompts = [scorer.rows[row].prompt_length for row in run.rows]
        cached = [(length - 1) // self.block * self.block for length in prompts]

        def is_tail(index: int) -> Array:
            return (run.origins[index] >= cached[index]) & (run.origins[index] < prompts[index])

        queries = run.per_token(is_tail).bool()[:, None, :, None]
        keys = run.per_token(lambda index: run.origins[index] < cached[index]).bool()[:, None, None]
        run.contexts.append(edited_attention(run.model, lambda allowed: allowed & ~(queries & keys)))
        if self.renumbers:
            run.positions = [np.arange(len(ids)) - cached[i] * is_tail(i) for i, ids in enumerate(run.token_ids)]

    def describe(self, scorer: Scorer, side: Side) -> Description:
        when = f"the prompt's tokens after its last whole block of {self.block} are prefilled alone"
        return Description(when, _FIX, f"block_size={self.block}")


def trials(fit: Fit) -> Iterator[Change]:
    length = fit.scorer.rows[fit.worst_row].prompt_length
    return (TailAlone(block, renumbers) for block in _BLOCKS if block < length for renumbers in (True, False))


CAUSE = Cause(NAME, trials=trials, order=3)
