"""Attaches the guard to veRL's weight syncs and to its own rejection filter."""

import inspect
import time
from collections.abc import Callable
from typing import Any

import ray
import wrapt
from omegaconf import DictConfig
from verl.checkpoint_engine import CheckpointEngineManager
from verl.trainer.ppo import rollout_corr_helper

from tim_adapters.verl import workers
from tim_adapters.verl.actor import sync_tap as guard_workers
from tim_adapters.verl.compat import require_method
from tim_adapters.verl.settings import guard as guard_settings
from tim_adapters.verl.settings.alignment import BUILT_IN
from tim_plugin import TimError
from tim_plugin.data.findings import Finding
from tim_plugin.doctor.hypotheses import stale_weights
from tim_plugin.errors import warn
from tim_plugin.guard.checksums import Checksums
from tim_plugin.run import Run

_FILTER = "compute_rollout_correction_and_rejection_mask"


class Guard:
    """Built before the trainer is, since the first sync comes before `fit`."""

    def __init__(self, config: DictConfig, run: Run) -> None:
        self._run = run
        self._engine, self._dtype = config.actor_rollout_ref.rollout.name, config.actor_rollout_ref.rollout.dtype
        self._obstacle = guard_settings.sync_obstacle(config)
        self._sent: Checksums = {}
        self._tapped: set[Any] = set()
        self._is_syncing = False
        self._filtered = 0, 0
        require_method(CheckpointEngineManager, "update_weights", "global_steps")
        require_method(rollout_corr_helper, _FILTER, "response_mask")
        wrapt.wrap_function_wrapper(CheckpointEngineManager, "update_weights", self._around_sync)
        wrapt.wrap_function_wrapper(rollout_corr_helper, _FILTER, self._around_filter)

    def attach(self, trainer: Any) -> None:
        """A user's own manager may override the method that syncs."""
        manager = trainer.checkpoint_manager
        if isinstance(manager, CheckpointEngineManager):
            if type(manager) is not CheckpointEngineManager:
                wrapt.wrap_function_wrapper(type(manager), "update_weights", self._around_sync)
        elif not self._obstacle:
            self._give_up(f"{type(manager).__name__} is not a CheckpointEngineManager")

    def summary(self) -> str:
        syncs = f"but not weight syncs: {self._obstacle}" if self._obstacle else "and each weight sync"
        return f"{self._run.config.guard}; checks each batch, {syncs}"

    def check_filter(self) -> None:
        """veRL has filtered the batch by the time that the plugin sees it."""
        filtered, self._filtered = self._filtered, (0, 0)
        self._run.note_filter("veRL's algorithm.rollout_correction.rollout_rs", *filtered)

    def _around_filter(self, original: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
        offered = inspect.signature(original).bind(*args, **kwargs).arguments["response_mask"].bool().any(-1)
        result = original(*args, **kwargs)
        self._filtered = int((offered & ~result[1].bool().any(-1)).sum()), int(offered.sum())
        return result

    def _around_sync(self, original: Callable[..., Any], manager: Any, args: Any, kwargs: Any) -> Any:
        if self._obstacle or self._is_syncing or not manager.replicas:
            return original(*args, **kwargs)
        trainer = manager.actor_wg.workers[:1]
        servers = {f"engine {replica.replica_rank}": replica.server_handle for replica in manager.replicas}
        self._once(trainer, guard_workers.tap_trainer, self._dtype)
        if self._engine == BUILT_IN:
            self._once(list(servers.values()), guard_workers.tap_built_in)
        self._is_syncing = True
        try:
            result = original(*args, **kwargs)
        finally:
            self._is_syncing = False
        if inspect.isawaitable(result):
            self._give_up("the sync is awaited by its caller")
        else:
            self._check(trainer, servers, args[0] if args else kwargs.get("global_steps"))
        return result

    def _check(self, trainer: list[Any], servers: dict[str, Any], version: int | None) -> None:
        started = time.perf_counter()
        [(sent, seconds)] = workers.call_each(trainer, guard_workers.take_sent, self._dtype)
        self._sent |= sent  # under LoRA, the base weights are sent once at most
        try:
            held = guard_workers.read_engines(list(servers.values()), self._engine, self._dtype)
        except (TimError, ray.exceptions.RayTaskError) as error:
            self._give_up(f"reading the engine's weights failed: {str(error).strip().splitlines()[-1]}")
            return
        if sent:
            self._run.after_sync(self._sent, dict(zip(servers, held, strict=True)), version)
        else:
            evidence = f"The sync of version {version} took no tensor from the trainer."
            self._run.report_sync([Finding(stale_weights.CAUSE, "engine", 1, evidence, stale_weights.FIX, True)])
        self._run.guard_seconds += seconds + time.perf_counter() - started

    def _once(self, actors: list[Any], install: Callable[..., None], *args: Any) -> None:
        workers.call_each([actor for actor in actors if actor not in self._tapped], install, *args)
        self._tapped.update(actors)

    def _give_up(self, obstacle: str) -> None:
        if self._run.config.guard == "stop":
            raise TimError(f"tim.guard=stop has to check each weight sync, but {obstacle}. Set ++tim.guard=warn")
        self._obstacle = obstacle
        warn(f"The guard cannot check weight syncs, since {obstacle}. It goes on checking each batch.")
