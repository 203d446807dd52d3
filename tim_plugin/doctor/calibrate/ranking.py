"""Holds a calibration's candidates, and the other corrections, against the zero-mismatch gradient."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from tim_plugin.config import TimConfig
from tim_plugin.data.trajectory import Trajectory
from tim_plugin.doctor.calibrate.calibration import Calibration
from tim_plugin.doctor.calibrate.gradient_error import Ranking, rank_corrections
from tim_plugin.doctor.rescore.scorer import require_vocabulary
from tim_plugin.doctor.rows import Array, Row
from tim_plugin.doctor.table import is_finite
from tim_plugin.engine.offline import score
from tim_plugin.errors import TimError
from tim_plugin.hf.precision import fast_float32_matmul, has_quick_bfloat16
from tim_plugin.hf.types import Model

MAX_ROWS = 64  # each candidate costs a backward pass over these
_CHECKED_ROWS = 8  # enough to show other weights
# Rounding keeps the mean gap to the trainer's own log-probs well below this.
_OTHER_WEIGHTS = 0.1
# Normalising over fewer tokens only ever raises a log-prob, where rounding goes both ways.
_ONE_SIDED = 0.7
_ROUNDING = 1e-3
_SETS_HINT = ". If the run had sampling_replay, no checkpoint will match, since a capture lacks the sampling sets"


class StepSample:
    """The first rows of one step, by default the latest, that have an advantage and the trainer's log-probs."""

    def __init__(self, step: int | None) -> None:
        self._wanted = step
        self.rows: list[Row] = []

    def watch(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            is_usable = math.isfinite(row.advantage) and not row.routes_omitted
            if self._wanted in (None, row.step) and is_usable and _compared(row).any():
                if self.rows and (row.step or 0) > (self.rows[0].step or 0):
                    self.rows = []
                if len(self.rows) < MAX_ROWS and (not self.rows or row.step == self.rows[0].step):
                    self.rows.append(row)
            yield row

    def rank(self, model: Model, calibration: Calibration) -> Ranking:
        if len(self.rows) < 2:
            where = "the capture" if self._wanted is None else f"step {self._wanted}"
            raise TimError(
                "--model needs at least two trajectories with an advantage and the trainer's log-probs, "
                f"and under routing replay their routes (tim.capture.step_bytes); {where} has {len(self.rows)}"
            )
        trajectories = list(map(_trajectory, self.rows))
        temperature = self.rows[0].info.effective_temperature
        self._require_same_weights(model, trajectories, temperature)
        advantages = [row.advantage for row in self.rows]
        dtype = torch.bfloat16 if has_quick_bfloat16(model.device) else None
        return rank_corrections(
            model, trajectories, advantages, _candidates(calibration), temperature, gradient_dtype=dtype
        )

    @torch.no_grad()
    def _require_same_weights(self, model: Model, trajectories: list[Trajectory], temperature: float) -> None:
        """Otherwise the distance between two checkpoints would be ranked as if it were the mismatch."""
        require_vocabulary(model, self.rows)
        with fast_float32_matmul(model):  # a row at a time, since the logits of a long one take gigabytes
            scores = [score(model, [trajectory], temperature)[0] for trajectory in trajectories[:_CHECKED_ROWS]]
        pairs = zip(self.rows, scores, strict=False)
        gaps = np.concatenate([(scored.cpu().numpy() - row.trainer)[_compared(row)] for row, scored in pairs])
        gaps = gaps[np.isfinite(gaps)]
        first = self.rows[0]
        renormalised = first.info.truncates and -gaps.mean() > max(_ONE_SIDED * np.abs(gaps).mean(), _ROUNDING)
        if (gap := np.abs(gaps).mean()) > _OTHER_WEIGHTS or renormalised:
            hint = _SETS_HINT if first.info.truncates else ""
            raise TimError(
                f"--model's log-probs differ from the trainer's at step {first.step} by {gap:.2g} on average. "
                f"Give the checkpoint from just before that step, or choose another with --step{hint}"
            )


def _compared(row: Row) -> Array:
    """Returns the sampled tokens that the trainer scored, by which --model is checked."""
    return row.mask & (False if row.trainer is None else is_finite(row.trainer))


def _trajectory(row: Row) -> Trajectory:
    routes = row.read_routes()
    log_probs = np.where(row.mask, row.rollout, 0).tolist()
    return Trajectory(row.token_ids.tolist(), row.mask.astype(int).tolist(), log_probs, routes=routes)


def _candidates(calibration: Calibration) -> dict[str, TimConfig]:
    tis = {"upper": calibration.clip.upper}
    upper = calibration.clip.upper
    corrections: dict[str, dict[str, object]] = {
        "none": {},
        **{f"tis {clip.upper:g}": {"tis": {"upper": clip.upper}} for clip in calibration.clips},
        **{
            f"tis {upper:g}, rejection {rejection.threshold:g}": {
                "tis": tis,
                "sequence_rejection": {"threshold": rejection.threshold},
            }
            for rejection in calibration.rejections
        },
        "icepop": {"tis": {"action": "mask", "lower": 0.5, "upper": 5}},
        "m2po": {"m2po": {}},
        "opsm": {"opsm": {}},
    }
    blocks = {name: {"corrections": methods} for name, methods in corrections.items()} | {"bypass": {"bypass": True}}
    return {name: TimConfig.model_validate(block) for name, block in blocks.items()}
