"""What a cause is to the judge. Each file in `causes/` defines one, as `CAUSE`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

from tim_plugin.data.findings import Finding, Side
from tim_plugin.data.run_info import RunInfo
from tim_plugin.doctor.live.comparisons import Comparisons
from tim_plugin.doctor.rescore.fit import Fit
from tim_plugin.doctor.rescore.search import Trials
from tim_plugin.doctor.rows import Array
from tim_plugin.doctor.table import Table
from tim_plugin.doctor.trend import Rise


class Cost(IntEnum):
    """What a cause's trials need, and so when they are run."""

    LOGITS = 0  # no forward pass: always, and in a live diagnosis too
    FEW_PASSES = 1  # always
    PASSES = 2  # if the side is further from the model than rounding explains
    SWEEP = 3  # dozens of passes: if it is far from the model


@dataclass(frozen=True)
class Defect:
    """Values that are no log-probs. `mark` finds them in a table's `rollout`, and `what` says what they are."""

    mark: Callable[[Table], Array]
    what: str
    fix: Mapping[str, str]


@dataclass(frozen=True)
class Pattern:
    """A shape of the gap that needs no model.

    Attributes:
        rank: a lower one is more particular, and is looked for first.
        is_conclusive: false if other causes give the same shape. The cause is then only a suspect.
        in_small_gaps: whether it can be told from rounding in a gap that is no larger than rounding's.
        in_any_row: whether it shows in a single row, even one whose weights are declared to lag.
        is_beyond_trials: whether it shows a form of the cause that its trials cannot reproduce.
        holds_over_steps: false if weights that fall behind give the same shape, since training sharpens a policy.
    """

    find: Callable[[Table], Finding | None]
    rank: int
    is_conclusive: bool = True
    in_small_gaps: bool = False
    in_any_row: bool = False
    is_beyond_trials: bool = False
    holds_over_steps: bool = True


@dataclass(frozen=True)
class RunHistory:
    """`least_lag` has, for each of the trainer's versions, the least lag that the engine declared for any token."""

    info: RunInfo
    rise: Rise | None
    is_verified: bool
    least_lag: Mapping[int, int]


@dataclass(frozen=True)
class Residual:
    """A side that no trial has brought near the model. It holds `share` of the gap.

    `whole` has both sides' log-probs of all rows of the step. The trainer `may_have_moved` on from the model's weights.
    If the model `lacks_images` that the rows had, it is the other side that has departed.
    """

    side: Side
    fit: Fit
    whole: Table
    share: float
    may_have_moved: bool
    lacks_images: bool


# What a live diagnosis compares: the trainer with itself, the engine's prefill with the trainer, and each side's
# log-probs of the step with those that the job gives now.
LiveTest = Literal["trainer", "prefill", "rollout", "recompute"]


@dataclass(frozen=True)
class Cause:
    """A cause brings the tests that can point to it. The judge decides what they show.

    Attributes:
        is_bug: false if a correction is a fair remedy.
        trials: the changes under which a model might reproduce a side.
        order: among causes of one `cost`, a lower one is tried first, and wins a tie.
        corrupt_rows: for each row of a table, whether it proves by itself that its log-probs are not its tokens'.
        from_history: a finding whose basis is a proof, or else a suspect.
        from_residual: a test of its own with the model, where no trial has reproduced a side.
        image_fixes: for each side, if the check of a row's images can prove this cause.
    """

    name: str
    is_bug: bool = True
    defect: Defect | None = None
    patterns: tuple[Pattern, ...] = ()
    trials: Trials | None = None
    cost: Cost = Cost.PASSES
    order: int = 0
    corrupt_rows: Callable[[Table], Array] | None = None
    from_history: Callable[[RunHistory], Finding | None] | None = None
    from_residual: Callable[[Residual], Finding | None] | None = None
    from_live: Mapping[LiveTest, Callable[[Comparisons], Finding | None]] = field(default_factory=dict)
    image_fixes: Mapping[str, str] = field(default_factory=dict)
