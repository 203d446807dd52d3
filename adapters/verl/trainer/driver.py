"""What the hooks on all of veRL's trainers share: start-up, and the exchange with the workers around an update."""

import functools
import json
import time
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor

from tim_adapters.patch import Original, patch
from tim_adapters.verl import compat, tiles, workers
from tim_adapters.verl.actor import alignment, loss
from tim_adapters.verl.engines.known import engine_named
from tim_adapters.verl.engines.protocol import Servers
from tim_adapters.verl.fields import BASELINES_FIELD
from tim_adapters.verl.settings import Launch, conflicts
from tim_adapters.verl.settings.run_info import read_run_info
from tim_adapters.verl.trainer.dashboards import Dashboards
from tim_adapters.verl.trainer.exact import ExactRun
from tim_adapters.verl.trainer.guard import GuardHooks
from tim_adapters.verl.trainer.head_check import heads_are_float32
from tim_adapters.verl.trainer.live import LiveHooks
from tim_adapters.verl.trainer.setup import Samplers, Setup
from tim_adapters.verl.trainer.stop import LastCheckpoint
from tim_adapters.verl.trainer.summary import summary
from tim_plugin import TimConfig, TimError
from tim_plugin.data.accumulator import Sums, merge
from tim_plugin.data.rollouts import Rollouts
from tim_plugin.data.routes import RouteLayout
from tim_plugin.data.run_info import RunInfo
from tim_plugin.errors import BrokenJobError, StoppedError, describe
from tim_plugin.failures import Failures
from tim_plugin.guard.live import LiveJob
from tim_plugin.hf.types import Tokenizer
from tim_plugin.log import logger
from tim_plugin.run import Run
from tim_plugin.step.apply import MeanOver

# These average over sequences whatever `loss_agg_mode` says.
_SEQUENCE_MEAN_LOSSES = ("sapo", "geo_mean")
# In a training worker's sums, before a feature that it has done without for some rows, and one that it has turned off.
_FALLBACK = "fallback/"
_OFF = "off/"
_RECORDED = {
    "reward": "critic/score/mean",
    "entropy": "actor/entropy",
    "length": "response_length/mean",
    "grad_norm": "actor/grad_norm",
}


class Driver:
    """`bypass` says whether the current batch goes without the recompute."""

    def __init__(self, launch: Launch) -> None:
        config = launch.config
        self.bypass = launch.tim.bypass
        self.is_synchronous = compat.is_synchronous(config)
        self.exact = ExactRun(launch) if launch.tim.exact else None
        self._launch = launch
        self._engine = engine_named(launch.get("rollout.name"))
        self._run = Run(launch.tim, self._run_info(launch.tim), _mean_over(launch), config.trainer.default_local_dir)
        self._setup = Setup(launch, self._run.failures)
        self._guard = GuardHooks(launch, self._run.guard) if self._run.guard else None
        self._unchecked_servers: Servers = []
        self._counts: list[Sums] = []
        self._fallbacks: set[str] = set()
        self._seconds = 0.0
        # Whether a rank may still hold the totals of an earlier update, because fetching those failed.
        self._has_leftovers = False
        self._last_checkpoint: LastCheckpoint | None = None
        self._step = 0
        # The last step that has changed the actor's weights.
        self._updated_step = 0
        self._dashboards = Dashboards()
        if self._run.guard:
            self._run.guard.notices.dashboards.append(self._dashboards)
            self._run.guard.before_stop = self._save_before_stop
        self._log.install(self)
        self._connect.install(self)
        if launch.tim.features:
            tiles.install_in_driver()

    def _run_info(self, tim: TimConfig) -> RunInfo:
        launch = Launch(self._launch.config, tim)
        return read_run_info(launch, self._engine.scheme(launch) if tim.match_quantization else None)

    @patch(f"{compat.TRACKING}.log", expects=("data", "step"))
    def _log(self, original: Original, tracking: object, data: Any, step: int, *args: Any, **kwargs: Any) -> object:
        """Every recipe: copies the reward, entropy, length and gradient norm into the run's record."""
        self._run.record_metrics(step, data, _RECORDED)
        return original(tracking, data, step, *args, **kwargs)

    @patch(f"{compat.TRACKING}.__init__", expects=())
    def _connect(self, original: Original, tracking: object, *args: object, **kwargs: object) -> None:
        """`guard`: finds the dashboards that incidents are written to."""
        original(tracking, *args, **kwargs)
        self._connect_dashboards(tracking)

    def _connect_dashboards(self, tracking: object) -> None:
        with self.failures.contained("an incident has not reached the dashboard"):
            self._dashboards.connect(tracking)

    @property
    def replays_sets(self) -> bool:
        return self._setup.replays_sets

    @property
    def layout(self) -> RouteLayout | None:
        return self._setup.layout

    @property
    def rewrites_loss(self) -> bool:
        return self._launch.tim.rewrites_loss

    @property
    def tim(self) -> TimConfig:
        """Returns the config without the features that have been turned off."""
        return self._setup.tim

    def add_seconds(self, seconds: float) -> None:
        """Counts time that the plugin has taken in another process."""
        self._seconds += seconds

    @property
    def failures(self) -> Failures:
        return self._run.failures

    @contextmanager
    def attached(self, trainer: Any, agent_loop_manager: object) -> Iterator[None]:
        """Set up every worker, for the duration of `fit`."""
        self.attach(trainer, Samplers.of(agent_loop_manager, compat.rollout_servers(trainer)))
        try:
            yield
        finally:
            self.close()

    def attach(self, trainer: Any, samplers: Samplers) -> None:
        setup = self._setup
        roles = setup.install(trainer.actor_rollout_wg.workers, samplers)
        self._unchecked_servers = samplers.servers
        if self._guard:
            self._guard.attach(trainer.checkpoint_manager)
        if tracking := getattr(trainer, "logger", None):  # the fully-async trainer has made it already
            self._connect_dashboards(tracking)
        if self._run.guard and self._run.guard.stops:
            self._last_checkpoint = LastCheckpoint(trainer, self._run.guard.checkpoints)
        live = LiveHooks(self._launch, trainer, setup, self._guard.unwatched if self._guard else nullcontext)
        diagnoser = self._run.allow_diagnosis(functools.partial(self._open_live, live))
        guard = {"guard": "off", "repair": "off, since the guard is"}
        if self._guard:
            guard = {"guard": self._guard.summary(), "repair": self._guard.repair_summary()}
        logger.info(
            summary(Launch(self._launch.config, setup.tim), roles, setup, guard, self._run.capture, diagnoser.request)
        )

    def _open_live(self, live: LiveHooks, version: int) -> LiveJob:
        """The diagnosis replays routes too, so the step's own counts of them are put aside first."""
        self._counts = self._call_ranks(alignment.drain)
        return live.open(version)

    def flush(self) -> None:
        self._run.flush()

    def close(self) -> None:
        self._run.close()

    def note_checkpoint(self, trainer: Any) -> None:
        """veRL has just saved one."""
        if guard := self._run.guard:
            with self.failures.contained("a checkpoint is not in the run's record"):
                guard.checkpoints.add(getattr(trainer, compat.checkpoint_counter(trainer)))

    @contextmanager
    def _may_stop(self) -> Iterator[None]:
        """Under `guard: stop`, whatever ends the run here first has a checkpoint saved, if the job still can."""
        try:
            yield
        except Exception as error:
            guard = self._run.guard
            if not guard or not self._last_checkpoint:
                raise
            if isinstance(error, TimError | BrokenJobError):
                reason = str(error)
            else:
                reason = describe(error)
            guard.note_stop(self._step, reason)
            if not isinstance(error, BrokenJobError):
                self._save_before_stop()
            with self.failures.contained("the stop has not reached the dashboard"):
                self._dashboards.log({"tim/guard/status": float(guard.incidents.status)}, self._step)
            guard.checkpoints.review()
            self.close()
            raise StoppedError(f"{reason}\n{self._last_checkpoint.advice()}") from error

    def _save_before_stop(self) -> None:
        if self._last_checkpoint:
            is_updated = self._updated_step == self._step
            self._last_checkpoint.save(self._step if is_updated else self._step - 1, is_mid_step=not is_updated)

    def check_servers(self, tokenizer: Tokenizer, awake: Servers | None = None) -> None:
        """Checks each server once, when it is awake and has its first weights. By default, all are."""
        servers = [server for server in self._unchecked_servers if awake is None or server in awake]
        self._unchecked_servers = [server for server in self._unchecked_servers if server not in servers]
        if servers and self._setup.tim.fp32_lm_head and self._engine.needs_head_check and not self.exact:
            self._check_heads(servers, tokenizer)
        if servers and self.exact:
            self.exact.self_test(servers, self._setup.actors)

    def _check_heads(self, servers: Servers, tokenizer: Tokenizer) -> None:
        tim = self._setup.tim
        if reason := self._engine.head_check_unsupported_reason(self._launch):
            logger.warning("The float32 head is switched on in the engine, but not checked there: %s.", reason)
            return
        is_rounded = False
        with self.failures.contained("the engine's float32 head is not checked", is_fatal=tim.guard == "stop"):
            is_rounded = not heads_are_float32(self._launch, servers, tokenizer)
        if not is_rounded:
            return
        problem = (
            f"tim.fp32_lm_head is on, but {self._launch.get('rollout.name')}'s log-probs do not come from float32 "
            "logits, so only the trainer would have them. Leave the engine's head unquantised and without LoRA"
        )
        if not tim.falls_back("fp32_lm_head"):
            raise TimError(f"{problem}, or set ++tim.fp32_lm_head=false")
        logger.warning("%s.", problem)
        self._setup.remove("fp32_lm_head")

    def weigh(self, read: Callable[[], Rollouts], write: Callable[[list[Tensor] | None], None], step: int) -> None:
        """Check and measure the batch that `read` gives. `write` gets its weights, or None if none are to be stored."""
        self._step = step
        with self._may_stop():
            self._weigh(read, write, step)

    def _weigh(self, read: Callable[[], Rollouts], write: Callable[[list[Tensor] | None], None], step: int) -> None:
        tim = self._setup.tim
        if tim is not self._run.config:
            self._run.reconfigure(tim, self._run_info(tim))
        self._counts = []
        consequence = "this batch is trained as without the plugin"
        with self._timed(), self.failures.contained(consequence, is_fatal=tim.needs_sound_rollouts):
            rollouts = read()
            if self._setup.images:
                self._setup.images.add_to(rollouts)
            weights = self._run.before_update(rollouts, step)
            write(weights if weights and tim.weighs_loss else None)
        if self._counts or self._has_leftovers:
            with self.failures.contained("the training ranks' totals are not reset"):
                self._call_ranks(_drain)
                self._has_leftovers = False
        if self._guard:
            self._guard.check_filter()
            self._guard.require_checked_syncs()

    def update_settings(self) -> dict[str, str]:
        """Returns what the loss needs beside the batch's rows."""
        if not self._run.baselines:
            return {}
        return {BASELINES_FIELD: json.dumps(self._run.baselines)}

    def after_update(self) -> None:
        self._updated_step = self._step
        with self._may_stop():
            self._collect_update()

    def _collect_update(self) -> None:
        answers = []
        is_stale = self._has_leftovers
        self._has_leftovers = True
        tim = self._setup.tim
        with self._timed():
            with self.failures.contained("this update is not measured", is_fatal=tim.guard == "stop"):
                answers = self._call_ranks(_drain)
                self._has_leftovers = False
            counts = merge([*self._counts, *(sums for _, sums in answers)])
            self._fallbacks.update(key for key in counts if key.startswith(_FALLBACK))
            self._setup.turn_off(key.removeprefix(_OFF) for key in counts if key.startswith(_OFF))
            reports = [report for report, _ in answers if report and not is_stale]
            first_log_probs = {row: values for report in reports for row, values in report.first_log_probs.items()}
            with self.failures.contained("this update is not measured", is_fatal=tim.needs_sound_rollouts):
                self._run.after_update([*(report.sums for report in reports), counts], first_log_probs)
        self.failures.count += sum(report.errors for report in reports)
        self.add_seconds(max((report.seconds for report in reports), default=0.0))

    def end_step(self, step: int) -> dict[str, float]:
        with self._may_stop():
            metrics = self._step_metrics(step)
        if self._last_checkpoint:
            with self.failures.contained("a stop's checkpoint may skip a batch of prompts"):
                self._last_checkpoint.note_step_end()
        return metrics

    def _step_metrics(self, step: int) -> dict[str, float]:
        metrics = {}
        is_fatal = self._setup.tim.needs_sound_rollouts
        with self._timed(), self.failures.contained("this step has no tim/ metrics", is_fatal):
            metrics = self._run.end_step()
        self._fallbacks.update(_FALLBACK + feature for feature in self._setup.off)
        metrics |= {f"tim/{key}": 1.0 for key in self._fallbacks}
        self._fallbacks = set()
        metrics["tim/seconds"] = self._seconds
        self._seconds = 0.0
        if self.exact:
            self.exact.end_step(metrics, step)
        return metrics

    def _call_ranks(self, function: Callable[[Any], Any]) -> list[Any]:
        return workers.call_each(self._setup.actors, function, seconds=workers.STEP_SECONDS)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds += time.perf_counter() - started


def _mean_over(launch: Launch) -> MeanOver:
    if launch.get("actor.loss_agg_mode").startswith("seq-"):
        return "sequences"
    if conflicts.loss_mode(launch.config) in _SEQUENCE_MEAN_LOSSES:
        return "sequences"
    return "tokens"


def _drain(process: object) -> tuple[loss.Report | None, Sums]:
    return loss.drain(process), alignment.drain(process)


def require_log_probs(fields: Container[str]) -> None:
    if "rollout_log_probs" not in fields:
        raise TimError(
            "the rollouts carry no log-probs. The agent loop has to return the engine's as "
            "AgentLoopOutput.response_logprobs, one for each response id."
        )
