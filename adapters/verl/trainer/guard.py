"""Attaches the guard to veRL's weight syncs and to its own rejection filter."""

import functools
import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from verl.utils.ray_utils import auto_await

from tim_adapters.patch import Original, patch
from tim_adapters.verl import compat
from tim_adapters.verl.engines.known import require_sync_check, sync_unsupported_reason
from tim_adapters.verl.settings import Launch
from tim_adapters.verl.trainer.deltas import DeltaChecks
from tim_adapters.verl.trainer.sync import Resender, SyncReader, generation_held, servers_of
from tim_plugin.errors import BrokenJobError, TimError, describe
from tim_plugin.guard.alarms import Guard
from tim_plugin.log import Throttle, logger


class GuardHooks:
    """Built before the trainer is, since the first sync comes before `fit`."""

    def __init__(self, launch: Launch, guard: Guard) -> None:
        self._launch = launch
        self._tim = launch.tim
        self._guard = guard
        self._unsupported_reason = sync_unsupported_reason(launch)
        self._reader = SyncReader(launch)
        self._deltas = DeltaChecks(always=guard.stops)
        self._is_syncing = False
        # Counts the syncs since the last one that could be checked. While reading fails, it is tried ever less often.
        self._retries = Throttle()
        self._unchecked: Exception | None = None
        self._filtered = 0, 0
        self._around_sync.install(self)
        self._around_filter.install(self)

    def attach(self, manager: object) -> None:
        """A user's own manager may override the method that syncs."""
        if isinstance(manager, self._around_sync.check()):
            self._around_sync.install(self, on=type(manager))
        elif not self._unsupported_reason:
            self._give_up(f"{type(manager).__name__} is not a CheckpointEngineManager")

    def summary(self) -> str:
        syncs = "and each weight sync"
        if self._unsupported_reason:
            syncs = f"but not weight syncs: {self._unsupported_reason}"
        elif self._launch.get("rollout.checkpoint_engine.backend") == compat.DELTA and not self._guard.stops:
            syncs = "and as many delta syncs as 1% of the run's time allows"
        return f"{self._tim.guard}; checks each batch, {syncs}"

    def repair_summary(self) -> str:
        if not self._tim.repair:
            return "off"
        syncs = "a sync that did not land is sent again"
        rows = "corrupt rows are left out"
        if self._unsupported_reason:
            syncs = "NOT of syncs, which are not checked"
        if self._tim.bypass or self._tim.exact:
            rows = "corrupt rows are NOT left out where the recompute is skipped"
        elif not self._tim.weighs_loss:
            rows = "corrupt rows are NOT left out, since the loss takes no weights from the plugin"
        return f"{syncs}; {rows}"

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """Syncs inside are not checked."""
        self._reader.forget_tap()
        with self._syncing():
            yield

    def require_checked_syncs(self) -> None:
        """Under `stop`, this runs at the next batch: only then is the engine asleep, with room to save a checkpoint."""
        if self._unchecked:
            raise TimError(
                f"tim.guard=stop has to check each weight sync, and could not: {describe(self._unchecked)}.\n"
                "To train on regardless, set ++tim.guard=warn"
            )

    def check_filter(self) -> None:
        """veRL has filtered the batch by the time that the plugin sees it."""
        filtered = self._filtered
        self._filtered = (0, 0)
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
        """`guard`: compares each engine's weights after a sync with what was sent. `repair`: repeats it."""
        version = args[0] if args else kwargs.get("global_steps")
        checked = self._checked(manager, version, functools.partial(original, manager, *args, **kwargs))

        async def awaited() -> object:
            with checked:
                return await original(manager, *args, **kwargs)

        if inspect.iscoroutinefunction(inspect.unwrap(original)):
            return awaited()
        with checked:
            return original(manager, *args, **kwargs)

    @contextmanager
    def _checked(self, manager: Any, version: int | None, send: Callable[[], object]) -> Iterator[None]:
        if self._is_syncing:
            yield
            return
        if self._unsupported_reason or not manager.replicas:
            with self.unwatched():
                yield
            return
        self._guard.syncs.expect(servers_of(manager))
        is_armed = self._arm(manager)
        repairs = is_armed and self._tim.repair
        with self._syncing(), generation_held(manager) if repairs else nullcontext():
            started = time.monotonic()
            yield
            seconds = time.monotonic() - started
            if manager.backend == compat.DELTA:
                self._deltas.note(seconds, is_armed)
            resender = None
            if repairs:
                resender = Resender(self._launch, manager, self._reader, self._guard.failures, send, seconds)
            if not (is_armed and self._check(manager, version, resender)):
                self._guard.syncs.report([], version)

    def _arm(self, manager: Any) -> bool:
        """Returns whether the coming sync can be checked, and is due for it."""
        with self._reading():
            if (manager.backend != compat.DELTA or self._deltas.prepare(manager)) and self._retries.is_due("sync"):
                self._reader.arm(manager)
                return True
        self._reader.forget_tap()
        return False

    def _check(self, manager: Any, version: int | None, resender: Resender | None) -> bool:
        with self._reading():
            self._guard.syncs.check(*self._reader.read(manager), version, resender)
            self._retries = Throttle()
            return True
        return False

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with self._guard.checking("a weight sync"):
                yield
        except BrokenJobError:
            raise
        except Exception as error:  # it comes this far only under `stop`
            self._unchecked = error
        self._guard.seconds += self._reader.seconds
        self._reader.seconds = 0.0

    @contextmanager
    def _syncing(self) -> Iterator[None]:
        self._is_syncing = True
        try:
            yield
        finally:
            self._is_syncing = False

    def _give_up(self, reason: str) -> None:
        require_sync_check(self._tim, reason)
        self._unsupported_reason = reason
        logger.warning("The guard cannot check weight syncs, since %s. It goes on checking each batch.", reason)
