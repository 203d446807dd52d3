"""One side hides tokens from attention that it should see, or attends to padding or to later tokens."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tim_plugin.data.findings import Finding, Side
from tim_plugin.doctor.cause import Cause
from tim_plugin.doctor.live.comparisons import Comparisons
from tim_plugin.doctor.live.sides import SPECIAL_IDS
from tim_plugin.doctor.rescore.changes import Change, Description, Pass, Stage
from tim_plugin.doctor.rescore.edits import (
    edited_attention,
)
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.scorer import Scorer
from tim_plugin.doctor.rows import Array
from tim_plugin.doctor.thresholds import REPRODUCED_SHARE
from tim_plugin.hf.structure import special_ids

NAME = "attention_mask"
_FIX = (
    "Build the attention mask from each row's length, never by comparing ids with the pad id or from the loss mask. "
    "Check that this side's attention kernel is causal, and is given the mask and all of a row's keys."
)
_MOST_IDS = 8
_MOST_LATER = 1024  # tokens after the scored ones, which attention that is not causal sees too
_PADDINGS = (4, 16, 64)


@dataclass(frozen=True)
class Hidden(Change):
    """Tokens of this id are masked, or with None those between turns. If it `renumbers`, positions skip them too."""

    token: int | None
    renumbers: bool

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        def is_seen(index: int) -> Array:
            row = scorer.rows[run.rows[index]]
            if self.token is not None:
                return run.token_ids[index] != self.token
            return row.mask[run.origins[index]] | (run.origins[index] < row.prompt_length)

        seen = run.per_token(is_seen).bool()[:, None, None]
        run.contexts.append(edited_attention(run.model, lambda allowed: allowed & seen))
        if self.renumbers:
            run.positions = [(is_seen(index).cumsum() - 1).clip(min=0) for index in range(len(run.rows))]

    def describe(self, scorer: Scorer, side: Side) -> Description:
        if self.token is None:
            return Description("the tokens between turns are masked out of attention", _FIX, "attention_mask")
        when = f"tokens of id {self.token} are masked out of attention, as padding is"
        return Description(when, _FIX, f"pad_token_id={self.token}")


@dataclass(frozen=True)
class Padding(Change):
    """Each prompt is padded on the left to `width` with this id, and attends to the padding."""

    token: int
    width: int
    renumbers: bool = False
    stage = Stage.TOKENS

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        for index, row in enumerate(run.rows):
            run.splice(index, 0, 0, [self.token] * max(self.width - scorer.rows[row].prompt_length, 0))
        if self.renumbers:
            run.positions = [origins.clip(min=0) for origins in run.origins]

    def describe(self, scorer: Scorer, side: Side) -> Description:
        when = f"prompts attend to left padding of id {self.token}, up to a length of about {self.width}"
        return Description(when, _FIX, "attention_mask")


@dataclass(frozen=True)
class NotCausal(Change):
    in_prompt_only: bool
    stage = Stage.TOKENS

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        for index, row in enumerate(() if self.in_prompt_only else run.rows):
            run.extend(index, scorer.rows[row].token_ids[len(scorer.token_ids[row]) :][:_MOST_LATER])

        def is_open(index: int) -> Array:
            origins = run.origins[index]
            return origins < (scorer.rows[run.rows[index]].prompt_length if self.in_prompt_only else np.inf)

        seen = run.per_token(is_open).bool()[:, None, None]
        run.contexts.append(edited_attention(run.model, lambda allowed: allowed | seen))

    def describe(self, scorer: Scorer, side: Side) -> Description:
        return Description(
            f"attention is not causal{' in the prompt' if self.in_prompt_only else ''}", _FIX, "is_causal"
        )


@dataclass(frozen=True)
class Chunks(Change):
    """Tokens attend only within chunks of `size`, or with 0 within each half of their row."""

    size: int

    def prepare(self, scorer: Scorer, run: Pass) -> None:
        def chunk(index: int) -> Array:
            half = (len(scorer.rows[run.rows[index]].mask) + 1) // 2
            return run.origins[index] // (self.size or half)

        chunks = run.per_token(chunk, -1)[:, None]
        together = chunks[..., None] == chunks[..., None, :]
        run.contexts.append(edited_attention(run.model, lambda allowed: allowed & together))

    def describe(self, scorer: Scorer, side: Side) -> Description:
        chunk = f"its chunk of {self.size}" if self.size else "its half of the row"
        return Description(f"each token attends only within {chunk}", _FIX, "attention_mask")


def _suspect_ids(fit: Fit, special: list[int]) -> list[int]:
    """Picks from the worst row's ids: the special ones, those after which the errors are largest, and the most
    common.
    """
    scorer = fit.scorer
    table = scorer.table
    previous = [scorer.token_ids[row][position - 1] for row, position in zip(table.row, table.position, strict=True)]
    worst = scorer.token_ids[fit.worst_row]
    followed = [token for token in np.bincount(previous, fit.errors).argsort()[::-1].tolist() if token in worst]
    common = Counter(token for ids in scorer.token_ids for token in ids.tolist())
    found = [*special, *followed[: _MOST_IDS // 2], *(token for token, _ in common.most_common())]
    return [token for token in dict.fromkeys(found) if token in worst][:_MOST_IDS]


def trials(fit: Fit) -> Iterator[Change]:
    scorer = fit.scorer
    special = list(dict.fromkeys([*special_ids(scorer.model.config.get_text_config()), 0]))
    hidden = [*_suspect_ids(fit, special), *([None] if scorer.table.turn.any() else [])]
    yield from (Hidden(token, renumbers) for token in hidden for renumbers in (False, True))
    yield from (NotCausal(False), NotCausal(True), Chunks(0))
    longest = len(scorer.token_ids[fit.worst_row])
    edges = [onset - 1 for onset in sorted(fit.onsets)[:1]] + [1 << power for power in range(4, longest.bit_length())]
    yield from map(Chunks, fit.climb(Chunks, edges[:1] + edges[1:][-3:], (2, longest)))
    prompt = scorer.rows[fit.worst_row].prompt_length
    widest = max(row.prompt_length for row in scorer.rows)
    for token, renumbers in itertools.product(special, (False, True)):
        make = functools.partial(Padding, token, renumbers=renumbers)
        yield make(widest)
        widths = [widest, *(prompt + count for count in _PADDINGS)]
        yield from map(make, fit.climb(make, widths, (prompt + 1, widest + 4 * _PADDINGS[-1])))


def in_prefill(compared: Comparisons) -> Finding | None:
    return compared.from_inputs("mask", NAME, "a mask that hides some of a row's own tokens", _FIX)


def in_recompute(compared: Comparisons) -> Finding | None:
    """The step's mask may have been built before the trainer's own code, which a live pass goes through."""
    experiments = compared.experiments
    fit = compared.fits["trainer"]
    for token in _suspect_ids(fit, experiments.settings["trainer"].get(SPECIAL_IDS, [])):
        scores = experiments.score(experiments.lines, hidden_ids=(token,), temperature=fit.scorer.temperature)
        if scores.inputs is None:
            return None
        left = float(np.abs(experiments.column(scores.log_probs) - fit.target).mean())
        if left < REPRODUCED_SHARE * fit.distance:
            evidence = (
                f"The trainer reproduces the step's log-probs when tokens of id {token} are masked out of attention, "
                f"as padding is: mean |d| falls from {fit.distance:.2g} to {left:.2g}."
            )
            return Finding(NAME, "trainer", 1 - left / fit.distance, evidence, _FIX, setting=f"pad_token_id={token}")
    return None


CAUSE = Cause(NAME, trials=trials, order=7, from_live={"prefill": in_prefill, "recompute": in_recompute})
