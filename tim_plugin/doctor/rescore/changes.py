"""A change is one way in which a side may have departed from the configured model. Each cause brings its own."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tim_plugin.data.findings import Side
from tim_plugin.doctor.rescore.edits import CacheEdit
from tim_plugin.doctor.rows import Array
from tim_plugin.hf.types import Model

if TYPE_CHECKING:
    from tim_plugin.doctor.rescore.scorer import Scorer


class Stage(IntEnum):
    """The stage at which a change acts, in the order of a sampler."""

    MODEL = 0
    WEIGHTS = 1
    TOKENS = 2
    FORWARD = 3
    HEAD = 4
    PENALTY = 5
    TEMPERATURE = 6
    SOFTMAX = 7
    SCORES = 8
    PLACES = 9


class Description(NamedTuple):
    """`when` ends the sentence "The model reproduces the side's log-probs when"."""

    when: str
    fix: str
    setting: str | None = None


@dataclass(frozen=True)
class Change:
    """Override `describe`, and the method of its stage."""

    stage: ClassVar[Stage] = Stage.FORWARD
    # Whether it may strike some rows and spare others.
    per_row: ClassVar[bool] = False
    # Whether it rounds. Noise then tips some values the other way, so even the right change leaves part of the gap.
    rounds: ClassVar[bool] = False
    # Whether the sampling sets that the run replayed no longer apply.
    drops_sets: ClassVar[bool] = False

    def prepare(self, scorer: "Scorer", run: "Pass") -> None:
        """Edits a forward pass, in the stages up to `FORWARD`."""

    def process(self, scorer: "Scorer", logits: Tensor) -> Tensor:
        """Returns new logits, [tokens, vocabulary], in the stages up to `TEMPERATURE`."""
        return logits

    def read(self, scorer: "Scorer", logits: Tensor) -> Tensor:
        """Returns each token's log-prob from the logits after the temperature, in the stage `SOFTMAX`."""
        raise NotImplementedError

    def adjust(self, scorer: "Scorer", scores: Array, earlier: "Setup") -> Array:
        """Returns new log-probs, given those under the changes before this one, in the stages from `SCORES` on."""
        return scores

    def describe(self, scorer: "Scorer", side: Side) -> Description:
        raise NotImplementedError


# The changes of one row, in the order of their stages.
Setup = tuple[Change, ...]


def ordered(changes: Sequence[Change]) -> Setup:
    return tuple(sorted(changes, key=lambda change: (change.stage, type(change).__name__)))


@dataclass
class Pass:
    """A forward pass over some of the scorer's rows. `origins` has each token's position in its row, or -1.

    `images` has each row's files.
    """

    model: Model
    rows: list[int]
    token_ids: list[Array]
    origins: list[Array]
    routes: list[Tensor] | None
    positions: list[Array] | None = None
    contexts: list[AbstractContextManager[object]] = field(default_factory=list)
    edit_cache: CacheEdit | None = None
    images: list[tuple[str, ...]] = field(default_factory=list)

    def splice(self, index: int, start: int, end: int, ids: Sequence[int] | Array = ()) -> None:
        """Put `ids` in place of a row's positions from `start` to `end`, none of which may be a scored one."""
        origins = self.origins[index]
        first = int((origins >= start).argmax()) if start else 0
        last = first + int(((origins >= start) & (origins < end)).sum())
        tokens = self.token_ids[index]
        self.token_ids[index] = np.concatenate([tokens[:first], np.asarray(ids, tokens.dtype), tokens[last:]])
        self.origins[index] = np.concatenate([origins[:first], np.full(len(ids), -1), origins[last:]])
        self.positions = None
        if self.routes:
            routes = self.routes[index]
            free = routes.new_full((len(ids), *routes.shape[1:]), -1)
            self.routes[index] = torch.cat([routes[:first], free, routes[last:]])

    def extend(self, index: int, ids: Array) -> None:
        """Extends it with the tokens of its row that follow the scored ones."""
        self.token_ids[index] = np.concatenate([self.token_ids[index], ids])
        self.origins[index] = np.concatenate([self.origins[index], self.origins[index][-1] + 1 + np.arange(len(ids))])
        self.positions = None
        if self.routes:
            self.routes[index] = torch.nn.functional.pad(self.routes[index], (0, 0, 0, 0, 0, len(ids)), value=-1)

    def per_token(self, values: Callable[[int], Any], filler: int = 0) -> Tensor:
        """Returns [rows, tokens] on the model's device, from the values of each row by its index in this pass."""
        rows = [torch.as_tensor(values(index)).long() for index in range(len(self.rows))]
        return torch.nn.utils.rnn.pad_sequence(rows, True, filler).to(self.model.device)
