"""When a run is diagnosed live, on which rows, and where the result goes."""

import random
import shlex
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tim_plugin.config.schema import DiagnoseConfig
from tim_plugin.data.diagnoses import LiveDiagnosis
from tim_plugin.data.rollouts import Rollouts, Rows
from tim_plugin.data.run_info import RunInfo
from tim_plugin.doctor.inquiry import inquire
from tim_plugin.doctor.live.experiments import Case
from tim_plugin.doctor.live.sides import EngineSide, TrainerSide
from tim_plugin.doctor.report.terminal import live_summary
from tim_plugin.doctor.table import k3_of
from tim_plugin.errors import BrokenJobError, TimError, describe
from tim_plugin.guard.batches import rows_of, worst_rows
from tim_plugin.guard.files import AnomalyFiles
from tim_plugin.hf.settings import Settings
from tim_plugin.log import Throttle, logger

REQUEST = "diagnose"
# An anomaly that lasts is diagnosed again after this many steps, and then after twice as many each time.
_PAUSE = 50


@dataclass(frozen=True)
class LiveJob:
    """The models of a running job. Rows that hold one of the `unscorable` ids need more than their tokens.

    The rest is as in `Case`. With `replays_routes`, the run replays them, whether or not the batch shows them.
    """

    engine: EngineSide
    trainer: TrainerSide
    declared: Settings
    dtypes: tuple[torch.dtype, torch.dtype]
    replays_routes: bool = False
    replays_sets: bool = False
    unscorable: frozenset[int] = frozenset()


class Diagnoser:
    """`open_job` is given the version of the trainer's weights. A file named `REQUEST` in `folder` asks for a turn."""

    def __init__(
        self,
        config: DiagnoseConfig,
        info: RunInfo,
        folder: Path,
        open_job: Callable[[int], LiveJob],
        files: AnomalyFiles,
    ) -> None:
        self.request = folder.expanduser().absolute() / REQUEST
        self._config = config
        self.info = info
        self._open_job = open_job
        self._files = files
        self._is_pending = False
        self._last_kind = ""
        self._last_alarm = -_PAUSE
        self._anomaly_step = 0
        self._pause = _PAUSE
        self._throttle = Throttle()
        self._tried: int | None = None
        self._latest: LiveDiagnosis | None = None

    def is_due(self, step: int) -> bool:
        """A diagnosis is due at a step that the recipe names, on request, or after an anomaly that was seen too late in
        its step.
        """
        is_due = self._is_pending or step in self._config.steps
        self._is_pending = False
        try:
            self.request.unlink()
        except OSError:
            return is_due
        return True

    def wants_anomaly(self, step: int, kind: str, is_too_late: bool, ends_run: bool) -> bool:
        """Returns whether to diagnose an anomaly now.

        If the weights have already moved, that is left to the next step.
        """
        lasts = (self._last_alarm, self._last_kind) == (step - 1, kind)
        self._last_alarm = step
        self._last_kind = kind
        if not self._config.on_anomaly or (self._config.on_anomaly == "before_stop" and not ends_run):
            return False
        if lasts:
            if step < self._anomaly_step + self._pause:
                return False
            self._pause *= 2
        self._anomaly_step = step
        if not lasts and not self._throttle.is_due("anomaly"):  # one that comes and goes, or changes its looks
            return False
        self._is_pending = is_too_late
        return not is_too_late

    def recent(self, step: int) -> LiveDiagnosis | None:
        """Returns the diagnosis of this step, or that of the anomaly which has lasted until it."""
        since = self._anomaly_step if self._last_alarm == step else step
        return self._latest if self._latest and self._latest.step >= since else None

    def diagnose(self, rollouts: Rollouts, step: int, **sync: Any) -> None:
        """It runs at most once a step, before its update. `sync` is what the guard knows of the last one.

        Raises only if the job cannot go on.
        """
        if self._tried == step:
            return
        self._tried = step
        try:
            self._diagnose(rollouts, step, sync)
        except BrokenJobError as error:
            raise BrokenJobError(
                f"Step {step}: the live diagnosis has left the job unable to go on, since {error}. The run ends here. "
                "Resume from the last checkpoint, with a lower tim.diagnose.max_length if it ran out of memory."
            ) from None
        except Exception as error:
            logger.warning("Step %d: the live diagnosis failed: %s. Training goes on.", step, describe(error))

    def _diagnose(self, rollouts: Rollouts, step: int, sync: dict[str, Any]) -> None:
        job = self._open_job(rollouts.trainer_version)
        old = rollouts.old_log_probs
        chosen = self._choose(rollouts, step, job.unscorable)
        rows = list(rows_of(rollouts, old, chosen, step, self.info, **sync))
        if rollouts.load_routes:
            routes = dict(zip(rows, rollouts.load_routes(chosen), strict=True))
        else:
            routes = None
        if routes is None and job.replays_routes:
            routes = {}
        k3: tuple[float | None, ...] = (None, None, None)
        if old is not None:
            k3 = _batch_k3(rollouts, old, self.info.max_lag == 0)
        case = Case(rows, job.declared, job.dtypes, routes, job.replays_sets, self._config.max_length, *k3)
        self._latest, columns = inquire(case, job.engine, job.trainer, self._config.seconds)
        extras: dict[int, dict[str, object]] = {
            index: {"experiments": columns.get(row)} for index, row in zip(chosen, rows, strict=True)
        }
        extras[chosen[0]]["diagnosis"] = asdict(self._latest)
        message = live_summary(self._latest)
        fault = sync.get("sync_fault")
        facts = vars(self.info) | {"sync_verified": sync.get("sync_verified"), "sync_fault": fault and asdict(fault)}
        try:
            path = self._files.save("diagnosis", step, rollouts, old, chosen, extras, facts)
            message += f"\nTo read this again: tim doctor {shlex.quote(str(path))}"
        except (TimError, OSError) as error:
            message += f"\nIt was not saved: {error}."
        (logger.warning if self._latest.findings else logger.info)("%s", message)

    def _choose(self, rollouts: Rollouts, step: int, unscorable: frozenset[int]) -> list[int]:
        """Returns the worst, and as many at random.

        Rows from the trainer's weights come before those from older ones.
        """
        barred = torch.tensor(sorted(unscorable), dtype=torch.long)
        rows = [row for row in rollouts.real_rows if rollouts.prompt_lengths[row] < self._config.max_length]
        rows = [row for row in rows if not torch.isin(rollouts.token_ids[row], barred).any()]
        if not rows:
            raise TimError(
                f"no row is text alone, with a prompt within tim.diagnose.max_length={self._config.max_length}"
            )
        rows = [row for row in rows if rollouts.mask[row].numpy()[rollouts.on_policy(row)].any()] or rows
        worst: Sequence[int] = []
        if rollouts.old_log_probs is not None:
            worst = worst_rows(rollouts, rollouts.old_log_probs, rows)[: (self._config.rows + 1) // 2]
        return list(dict.fromkeys([*worst, *random.Random(step).sample(rows, len(rows))]))[: self._config.rows]


def _batch_k3(rollouts: Rollouts, trainer: Rows, is_synchronous: bool) -> tuple[float | None, ...]:
    """Returns the k3 of all tokens, and the k3 and mean |d| of those from the trainer's weights."""
    totals = np.zeros(5)
    for row in rollouts.real_rows:
        usable, d = rollouts.compared(row, trainer)
        k3 = k3_of(d.astype(float))
        current = usable & (rollouts.on_policy(row) | is_synchronous)
        totals += usable.sum(), k3.sum(), current.sum(), k3[current].sum(), np.abs(d[current]).sum()
    tokens, k3_sum, current_tokens, current_k3, current_gap = totals.tolist()
    if not current_tokens:
        return k3_sum / tokens if tokens else None, None, None
    return k3_sum / tokens, current_k3 / current_tokens, current_gap / current_tokens
