"""One side is given less of the prompt than the capture holds."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tim_plugin.data.findings import Side
from tim_plugin.doctor.cause import Cause
from tim_plugin.doctor.rescore.changes import Change, Description, Pass, Stage
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.scorer import Scorer

NAME = "truncated_prompt"
_FIX = (
    "Give both sides the same prompt. Check data.max_prompt_length and data.truncation, the engine's max_model_len and "
    "truncate_prompt_tokens, and whether both apply the same chat template and system prompt."
)
_STARTS = 6
_ENDS = ("start", "end", "middle")


@dataclass(frozen=True)
class CutPrompt(Change):
    """Prompts lose tokens at their start, end or middle: `count` of them, or if it `keeps`, all but those."""

    end: str
    keeps: bool
    count: int
    stage = Stage.TOKENS

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        for index, row in enumerate(run.rows):
            length = scorer.rows[row].prompt_length
            lost = min(length - self.count if self.keeps else self.count, length - 1)
            if lost > 0:
                start = {"start": 0, "end": length - lost, "middle": (length - lost) // 2}[self.end]
                run.splice(index, start, start + lost)

    def describe(self, scorer: Scorer, side: Side) -> Description:
        if self.keeps:
            when = f"prompts are cut to {self.count} tokens at their {self.end}"
            return Description(when, _FIX, f"max_prompt_length={self.count}")
        return Description(f"each prompt lacks {self.count} tokens at its {self.end}", _FIX, "prompt")


def trials(fit: Fit) -> Iterator[Change]:
    length = fit.scorer.rows[fit.worst_row].prompt_length
    powers = [1 << power for power in range(3, length.bit_length())][-3:]
    even = np.linspace(1, max(length - 2, 1), _STARTS).round().astype(int).tolist()
    for end in _ENDS:
        for kept in fit.climb(functools.partial(CutPrompt, end, True), {*powers, *even}, (1, length - 1)):
            yield CutPrompt(end, True, kept)
            yield CutPrompt(end, False, length - kept)


CAUSE = Cause(NAME, trials=trials, order=9)
