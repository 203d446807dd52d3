"""What a live diagnosis asks of an engine and of a trainer. Adapters carry these calls to wherever the models are."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Literal, Protocol

from torch import Tensor

from tim_plugin.doctor.locate.compare import Errors
from tim_plugin.doctor.locate.traces import Trace
from tim_plugin.hf.settings import Settings

# Among a side's settings, beside those of its config: what its modules hold, and which keys turn dropout on.
ROUTER_BIAS = "router bias"
DROPOUT = "dropout keys"
# And of a Hugging Face trainer: the code in its backbone that is not transformers' own.
FOREIGN_CODE = "foreign code"
# And the ids that its config has for padding, and for the start and end of a sequence.
SPECIAL_IDS = "special ids"
FedInput = Literal["ids", "mask", "positions"]
# Among the changes of a `Job`: the modules' own numbers as the config gives them.
RESTORED = "module attributes"
# The ids of the plugin's own requests to an engine start with this.
REQUEST_PREFIX = "tim-plugin-"
# An engine holds the logits of this many tokens of a prompt at a time: 80 MB in float32 at a vocabulary of 152k.
SCORED_BLOCK = 128


@dataclass(frozen=True)
class TraceRequest:
    """Trace these `positions` of the row `ids`, at the keys that end in one of `endings`.

    An engine that `is_idle` runs no other request, so that the tokens which it decodes can be traced too.
    """

    ids: list[int]
    positions: list[int]
    endings: list[str]
    is_idle: bool


@dataclass
class EngineAnswer:
    """`log_probs` line up with `ids`, prompt included. `version` is that of the engine's weights, if it says."""

    ids: list[int]
    log_probs: list[float]
    trace: Trace | None = None
    version: int | None = None


class EngineSide(Protocol):
    # That of the log-probs which it gives here, whatever the run samples at.
    temperature: float
    is_idle: bool

    def awake(self) -> AbstractContextManager[object]:
        """The other calls run inside this context."""

    def settings(self) -> Settings: ...

    def prefill(self, watch: TraceRequest, seconds: float) -> EngineAnswer: ...

    def decode(self, watch: TraceRequest, tokens: int, seconds: float) -> EngineAnswer:
        """Decodes greedily, or from a seed of its own, so that the engine's random state stays as it is."""


@dataclass
class Line:
    """One row for the trainer. The last norm's output is returned at the positions `kept`."""

    ids: Tensor
    kept: Tensor
    routes: Tensor | None = None
    trace: Trace | None = None


@dataclass
class Job:
    """One pass over `lines`: each alone, or `together` in micro-batches as a step would have them, and then so
    many `repeats` of that, whose log-probs follow each other.

    `with_dropout` runs as in an update. With `changes`, the model has these settings. Each `tap` does one thing:
    `shake` adds rounding noise of `size`, `compare` feeds it the traces, and `route` gives only the routers their
    inputs from the traces, so that they pick the engine's experts. With `hidden_ids`, even none, the model gets
    plain positions in place of the framework's, and a mask that hides those ids alone.
    """

    lines: Sequence[Line]
    temperature: float
    together: bool = False
    repeats: int = 1
    with_dropout: bool = False
    changes: Settings = field(default_factory=dict)
    tap: Literal["shake", "compare", "route"] | None = None
    size: float = 0.0
    hidden_ids: tuple[int, ...] | None = None


@dataclass
class Scores:
    """Holds the scores for each line, as far as a rank has them. `unsupported_reason` says why the job could not be
    run.

    For a job with `hidden_ids`, `inputs` are those that the framework got wrong, or None if they could not be seen.
    """

    log_probs: list[Tensor] = field(default_factory=list)
    hidden: list[Trace] = field(default_factory=list)
    errors: list[Errors] = field(default_factory=list)
    unsupported_reason: str | None = None
    inputs: set[FedInput] | None = None

    @classmethod
    def joined(cls, ranks: Sequence["Scores"]) -> "Scores":
        """Joins the scores of the ranks of one copy of the model."""
        whole = cls(next((scores.log_probs for scores in ranks if scores.log_probs), []), ranks[0].hidden)
        whole.unsupported_reason = next(
            (scores.unsupported_reason for scores in ranks if scores.unsupported_reason), None
        )
        whole.inputs = ranks[0].inputs
        seen = set()
        for rank in ranks:
            for ours, theirs in zip(whole.hidden, rank.hidden, strict=False):
                ours.join(theirs)
            places = [(error.spot.key, *error.positions.tolist()) for error in rank.errors]
            whole.errors += [error for error, place in zip(rank.errors, places, strict=True) if place not in seen]
            seen.update(places)
        return whole


class TrainerSide(Protocol):
    def settings(self) -> Settings: ...

    def run(self, job: Job, seconds: float) -> Scores: ...

    def project(self, hidden: Tensor, seconds: float) -> Tensor:
        """Returns the head's outputs in float32, [tokens, vocabulary], before any scale or cap."""
