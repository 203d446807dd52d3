"""Opens a veRL run's engine and trainer for a live diagnosis."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import ray
import torch
from torch import Tensor

from tim_adapters.verl import compat, workers
from tim_adapters.verl.actor import live
from tim_adapters.verl.engines.known import engine_named
from tim_adapters.verl.engines.live import Access
from tim_adapters.verl.engines.protocol import Servers
from tim_adapters.verl.settings import Launch
from tim_adapters.verl.trainer.setup import Setup
from tim_plugin.data.routes import RouteLayout
from tim_plugin.doctor.live.sides import Job, Scores
from tim_plugin.errors import BrokenJobError, TimError, describe
from tim_plugin.guard.live import LiveJob
from tim_plugin.hf.settings import Settings, read_settings
from tim_plugin.hf.structure import media_ids

# Ranks that are in step finish a job together. One that is this late after another's error is stuck in a collective.
_IN_STEP_SECONDS = 15


class Workers:
    """The training workers, as the trainer's side."""

    def __init__(self, actors: Servers, layout: RouteLayout | None, dtype: torch.dtype, vocabulary: int) -> None:
        self._actors = actors
        self._layout = layout
        self._dtype = dtype
        self._vocabulary = vocabulary

    def settings(self) -> Settings:
        return {key: value for rank in self._call(0, "settings") for key, value in rank.items()}

    def run(self, job: Job, seconds: float) -> Scores:
        return Scores.joined(self._call(seconds, "run", ray.put(job)))

    def project(self, hidden: Tensor, seconds: float) -> Tensor:
        parts = dict(self._call(seconds, "project", ray.put(hidden.to(self._dtype))))
        return torch.cat([parts[number] for number in sorted(parts)], -1)[:, : self._vocabulary]

    def _call(self, seconds: float, *call: object) -> list[Any]:
        """A pass cannot be interrupted, so its outcome is awaited past the diagnosis's `seconds`."""
        ranks = {
            actor.__ray_call__.remote(workers.on_own_device, live.call, self._layout, *call): rank
            for rank, actor in enumerate(self._actors)
        }
        pending = list(ranks)
        replies: dict[int, live.RankReply] = {}
        failure = None
        patience = seconds + workers.STEP_SECONDS
        while pending:
            done, pending = ray.wait(pending, timeout=_IN_STEP_SECONDS if failure else patience)
            if not done:
                waiting = ", ".join(str(ranks[late]) for late in pending)
                if failure:
                    raise BrokenJobError(f"{failure}, and rank {waiting} waits for it in a collective")
                raise BrokenJobError(f"training rank {waiting} has not answered for {patience:.0f} s")
            rank = ranks[done[0]]
            reply = replies[rank] = _reply(done[0])
            if reason := reply.error or reply.refusal:
                failure = failure or f"training rank {rank} failed with {reason}"
            if not reply.is_intact:
                raise BrokenJobError(
                    f"training rank {rank} failed with {reason}, and cannot be restored to its earlier state"
                )
        if any(reply.error for reply in replies.values()):
            raise RuntimeError(failure)
        for reply in replies.values():
            if reply.refusal:
                raise TimError(reply.refusal)
        return [replies[rank].answer for rank in sorted(replies) if replies[rank].answer is not None]


def _reply(call: Any) -> live.RankReply:
    try:
        return workers.wait([call])[0]
    except ray.exceptions.RayError as error:
        return live.RankReply(error=describe(error), is_intact=not isinstance(error, ray.exceptions.RayActorError))


class LiveHooks:
    """A sync that only wakes the engine is made inside `unwatched`."""

    def __init__(
        self,
        launch: Launch,
        trainer: Any,
        setup: Setup,
        unwatched: Callable[[], AbstractContextManager[object]],
    ) -> None:
        self._launch = launch
        self._trainer = trainer
        self._setup = setup
        self._unwatched = unwatched

    def open(self, version: int) -> LiveJob:
        launch = self._launch
        (manager, shares_devices) = compat.serving_manager(self._trainer)
        is_idle = compat.is_synchronous(launch.config)
        awake = functools.partial(self._awake, manager, version, shares_devices, is_idle)
        engine = engine_named(launch.get("rollout.name"))
        side = engine.live_side(Access(manager.replicas[0].server_handle, awake, is_idle), launch)
        config = self._checkpoint_config
        dtype = compat.trainer_dtype(launch.config)
        declared = read_settings(config)
        trainer = Workers(self._setup.actors, self._setup.layout, dtype, declared["vocab_size"])
        return LiveJob(
            side,
            trainer,
            declared,
            (getattr(torch, launch.get("rollout.dtype"), torch.bfloat16), dtype),
            bool(launch.get("rollout.enable_rollout_routing_replay")) and "routing_replay" not in self._setup.off,
            self._setup.replays_sets,
            media_ids(config),
        )

    @functools.cached_property
    def _checkpoint_config(self) -> Any:
        return compat.checkpoint_config(self._launch.config)

    @contextmanager
    def _awake(self, manager: Any, version: int, shares_devices: bool, is_synchronous: bool) -> Iterator[None]:
        """Wakes it as veRL does between two steps.

        An engine that sleeps has dropped its weights, so it gets the same again.
        """
        with ExitStack() as stack:
            if shares_devices and self._launch.get("rollout.free_cache_engine"):
                with self._unwatched():
                    _or_broken("waking the engine", manager.update_weights, version)
                stack.callback(_or_broken, "sending the engine back to sleep", manager.sleep_replicas)
            if shares_devices and not is_synchronous:
                _or_broken("resuming the engine", manager.resume_generation_replicas)
                stack.callback(_or_broken, "pausing the engine again", manager.abort_replicas)
            yield


def _or_broken(what: str, call: Callable[..., object], *args: object) -> None:
    """One that stops halfway leaves ranks and engines in an unknown state."""
    try:
        workers.run_to_end(functools.partial(call, *args))
    except Exception as error:
        raise BrokenJobError(f"{what} failed: {describe(error)}") from None
