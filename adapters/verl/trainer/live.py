"""Opens a veRL run's engine and trainer for a live diagnosis."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import ray
import torch
from torch import Tensor

from tim_adapters.verl import compat
from tim_adapters.verl.actor import live
from tim_adapters.verl.engines.known import engine_named
from tim_adapters.verl.engines.live import Access
from tim_adapters.verl.engines.protocol import Servers
from tim_adapters.verl.settings import Launch
from tim_adapters.verl.workers import on_own_device
from tim_plugin.data.routes import RouteLayout
from tim_plugin.doctor.live.sides import Job, Scores
from tim_plugin.guard.live import LiveJob
from tim_plugin.hf.settings import Settings, read_settings

_PATIENCE_SECONDS = 60


class Workers:
    """The training workers, as the trainer's side."""

    def __init__(self, actors: Servers, layout: RouteLayout | None, dtype: torch.dtype, vocabulary: int) -> None:
        self._actors, self._layout, self._dtype, self._vocabulary = actors, layout, dtype, vocabulary

    def settings(self) -> Settings:
        return {key: value for rank in self._call(_PATIENCE_SECONDS, "settings") for key, value in rank.items()}

    def run(self, job: Job, seconds: float) -> Scores:
        return Scores.joined(self._call(seconds, "run", ray.put(job)))

    def project(self, hidden: Tensor, seconds: float) -> Tensor:
        parts = dict(self._call(seconds, "project", ray.put(hidden.to(self._dtype))))
        return torch.cat([parts[number] for number in sorted(parts)], -1)[:, : self._vocabulary]

    def _call(self, seconds: float, *call: object) -> list[Any]:
        calls = [actor.__ray_call__.remote(on_own_device, live.call, self._layout, *call) for actor in self._actors]
        return [answer for answer in ray.get(calls, timeout=seconds) if answer is not None]


class LiveHooks:
    """A sync that only wakes the engine is made inside `unwatched`."""

    def __init__(
        self,
        launch: Launch,
        trainer: Any,
        layout: RouteLayout | None,
        replays_sets: bool,
        unwatched: Callable[[], AbstractContextManager[object]],
    ) -> None:
        self._launch, self._trainer, self._layout = launch, trainer, layout
        self._replays_sets, self._unwatched = replays_sets, unwatched

    def open(self, version: int) -> LiveJob:
        launch, (manager, shares_devices) = self._launch, compat.serving_manager(self._trainer)
        is_idle = compat.is_synchronous(launch.config)
        awake = functools.partial(self._awake, manager, version, shares_devices, is_idle)
        engine = engine_named(launch.get("rollout.name"))
        side = engine.live_side(Access(manager.replicas[0].server_handle, awake, is_idle), launch)
        config, dtype = self._checkpoint_config, compat.trainer_dtype(launch.config)
        declared = read_settings(config)
        trainer = Workers(self._trainer.actor_rollout_wg.workers, self._layout, dtype, declared["vocab_size"])
        media = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
        return LiveJob(
            side,
            trainer,
            declared,
            (getattr(torch, launch.get("rollout.dtype"), torch.bfloat16), dtype),
            bool(launch.get("rollout.enable_rollout_routing_replay")),
            self._replays_sets,
            frozenset(filter(None, media)),
        )

    @functools.cached_property
    def _checkpoint_config(self) -> Any:
        return compat.checkpoint_config(self._launch.config)

    @contextmanager
    def _awake(self, manager: Any, version: int, shares_devices: bool, is_synchronous: bool) -> Iterator[None]:
        """As veRL does between two steps. An engine that sleeps has dropped its weights, so it gets the same again."""
        with ExitStack() as stack:
            if shares_devices and self._launch.get("rollout.free_cache_engine"):
                stack.callback(manager.sleep_replicas)
                with self._unwatched():
                    manager.update_weights(version)
            if shares_devices and not is_synchronous:
                stack.callback(manager.abort_replicas)
                manager.resume_generation_replicas()
            yield
