"""Attaches the guard to veRL's weight syncs and to its own rejection filter."""

import inspect
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from verl.utils.ray_utils import auto_await

from tim_adapters.patch import Original, patch
from tim_adapters.verl import compat, workers
from tim_adapters.verl.actor import sync_tap
from tim_adapters.verl.engines.known import engine_named, require_unobstructed, sync_obstacle, sync_scheme
from tim_adapters.verl.settings import Launch
from tim_plugin.data.findings import Finding
from tim_plugin.doctor.causes import stale_weights
from tim_plugin.guard.alarms import Guard
from tim_plugin.log import Throttle, logger


class GuardHooks:
    """Built before the trainer is, since the first sync comes before `fit`."""

    def __init__(self, launch: Launch, guard: Guard) -> None:
        self._tim, self._guard, self._obstacle = launch.tim, guard, sync_obstacle(launch)
        self._engine, self._dtype = engine_named(launch.get("rollout.name")), launch.get("rollout.dtype")
        self._scheme = sync_scheme(launch)
        self._is_syncing = False
        # The worker whose tap is known to be empty, and so needs no call before the next sync.
        self._emptied: object = None
        # Counts the syncs since the last one that could be checked. While reading fails, it is tried ever less often.
        self._retries = Throttle()
        self._filtered = 0, 0
        self._around_sync.install(self)
        self._around_filter.install(self)

    def attach(self, manager: object) -> None:
        """A user's own manager may override the method that syncs."""
        if isinstance(manager, self._around_sync.check()):
            self._around_sync.install(self, on=type(manager))
        elif not self._obstacle:
            self._give_up(f"{type(manager).__name__} is not a CheckpointEngineManager")

    def summary(self) -> str:
        syncs = f"but not weight syncs: {self._obstacle}" if self._obstacle else "and each weight sync"
        return f"{self._tim.guard}; checks each batch, {syncs}"

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """Syncs inside are not checked."""
        self._is_syncing, self._emptied = True, None
        try:
            yield
        finally:
            self._is_syncing = False

    def check_filter(self) -> None:
        """veRL has filtered the batch by the time that the plugin sees it."""
        filtered, self._filtered = self._filtered, (0, 0)
        self._guard.check_filter("veRL's algorithm.rollout_correction.rollout_rs", *filtered)

    @patch(compat.REJECTION, expects=("response_mask",))
    def _around_filter(self, original: Original, *args: object, **kwargs: object) -> object:
        """`guard`: counts the rows that veRL's own filter discards."""
        result = original(*args, **kwargs)
        with self._guard.checking("veRL's filter"):
            mask = inspect.signature(original).bind(*args, **kwargs).arguments["response_mask"]
            offered = mask.bool().any(-1)
            self._filtered = int((offered & ~result[1].bool().any(-1)).sum()), int(offered.sum())
        return result

    @patch(f"{compat.SYNC_MANAGER}.update_weights", expects=("global_steps",), outermost=auto_await)
    def _around_sync(self, original: Original, manager: Any, *args: Any, **kwargs: Any) -> object:
        """`guard`: reads each engine's weights after a sync, and compares them with what was sent."""
        checked = self._checked(manager, args[0] if args else kwargs.get("global_steps"))

        async def awaited() -> object:
            with checked:
                return await original(manager, *args, **kwargs)

        if inspect.iscoroutinefunction(inspect.unwrap(original)):
            return awaited()
        with checked:
            return original(manager, *args, **kwargs)

    @contextmanager
    def _checked(self, manager: Any, version: int | None) -> Iterator[None]:
        emptied, self._emptied = self._emptied, None
        if self._obstacle or self._is_syncing or not manager.replicas:
            yield
            return
        self._guard.expect_sync(_servers(manager))
        sender = None
        if self._retries.is_due("sync"):
            with self._guard.checking("a weight sync"):
                sender = self._tap(manager, emptied)
        with self.unwatched():
            yield
        is_checked = False
        if sender is not None:
            with self._guard.checking("a weight sync"):
                self._check(manager, sender, version)
                is_checked = True
                self._retries = Throttle()
        if not is_checked:
            self._guard.report_sync([], version)

    def _tap(self, manager: Any, emptied: object) -> Any:
        sender = compat.sync_senders(manager)[0]
        if sender is not emptied:
            workers.call_each([sender], sync_tap.start, self._dtype, self._scheme, seconds=workers.STEP_SECONDS)
        return sender

    def _check(self, manager: Any, sender: Any, version: int | None) -> None:
        with ThreadPoolExecutor(1) as beside:  # the trainer's fingerprint arrives while the engines take theirs
            taking = beside.submit(workers.call_each, [sender], sync_tap.take_sent, seconds=workers.STEP_SECONDS)
            held = self._engine.read_weights(_servers(manager))
        [(sent, seconds)] = taking.result()
        self._emptied = sender
        self._guard.seconds += seconds
        if sent.entries:
            self._guard.check_sync(sent, held, version)
        else:
            evidence = f"The sync of version {version} took no tensor from the trainer."
            self._guard.report_sync(
                [Finding(stale_weights.NAME, "engine", 1, evidence, stale_weights.FIX, "proof")], version
            )

    def _give_up(self, obstacle: str) -> None:
        require_unobstructed(self._tim, obstacle)
        self._obstacle = obstacle
        logger.warning("The guard cannot check weight syncs, since %s. It goes on checking each batch.", obstacle)


def _servers(manager: Any) -> dict[str, Any]:
    """A run can have several managers, each with engines of its own."""
    return {f"engine {replica.replica_rank}": replica.server_handle for replica in manager.replicas}
