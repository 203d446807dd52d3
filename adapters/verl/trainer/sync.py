"""One of veRL's weight syncs, as the guard reads and repairs it."""

import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from tim_adapters.verl import compat, workers
from tim_adapters.verl.actor import resend, sync_tap
from tim_adapters.verl.engines.known import engine_named, sync_scheme
from tim_adapters.verl.engines.protocol import Held
from tim_adapters.verl.settings import Launch
from tim_plugin.align.shadow import shadowed
from tim_plugin.errors import BrokenJobError
from tim_plugin.failures import Failures
from tim_plugin.guard.weights.fingerprints import Fingerprint
from tim_plugin.guard.weights.refresh import Joins

# veRL's own calls, to send an engine to sleep and to sync it, are tried this many times.
_TRIES = 3
# A sync that is sent again may take this many times as long as the first, and at least this long.
_SLOWER = 10
_LEAST_SECONDS = 600.0


class SyncReader:
    """Reads both sides of a run's syncs. `seconds` is what the trainer's fingerprints took since it was last reset."""

    def __init__(self, launch: Launch) -> None:
        # Once it is set, the engines refresh these copies, and those with a formula, before each reading.
        self.refreshed: Joins | None = None
        self.seconds = 0.0
        self._engine = engine_named(launch.get("rollout.name"))
        self._dtype = launch.get("rollout.dtype")
        self._scheme = sync_scheme(launch)
        # The worker whose tap is known to be empty, and so needs no call before the next sync.
        self._emptied: object = None

    def forget_tap(self) -> None:
        """A sync is about to fill it unread."""
        self._emptied = None

    def arm(self, manager: Any) -> None:
        sender = compat.sync_senders(manager)[0]
        emptied = self._emptied
        self._emptied = None
        if sender is not emptied:
            workers.call_each([sender], sync_tap.start, self._dtype, self._scheme, seconds=workers.STEP_SECONDS)

    def read(self, manager: Any) -> tuple[Fingerprint, Held]:
        sender = compat.sync_senders(manager)[0]
        with ThreadPoolExecutor(1) as beside:  # the trainer's fingerprint arrives while the engines take theirs
            taking = beside.submit(workers.call_each, [sender], sync_tap.take_sent, seconds=workers.STEP_SECONDS)
            held = self.read_engines(manager)
        [(sent, seconds)] = taking.result()
        self._emptied = sender
        self.seconds += seconds
        return sent, held

    def read_engines(self, manager: Any) -> Held:
        return self._engine.read_weights(servers_of(manager), self.refreshed)


class Resender:
    """The guard's `Repairer`. `send` is veRL's sync, as it was called, and took `seconds`."""

    def __init__(
        self,
        launch: Launch,
        manager: Any,
        reader: SyncReader,
        failures: Failures,
        send: Callable[[], object],
        seconds: float,
    ) -> None:
        self._manager = manager
        self._reader = reader
        self._failures = failures
        self._send = send
        self._deadline = max(_LEAST_SECONDS, _SLOWER * seconds)
        # A colocated engine shares its memory with the tensors that a sync gathers, and veRL's sync wakes it.
        self._sleeps = manager.backend == "naive" and launch.get("rollout.free_cache_engine")
        self._sends_part = manager.backend == compat.DELTA or (manager.backend == "naive" and launch.has_adapter)

    def resend(self, with_base: bool) -> tuple[Fingerprint, Held]:
        self._reader.arm(self._manager)
        if with_base and self._sends_part:
            senders = compat.sync_senders(self._manager)
            workers.on_all_or_none(senders, resend.send_everything, resend.send_as_usual)
        self._sleep_and_send()
        return self._reader.read(self._manager)

    def refresh_copies(self, joins: Joins) -> Held:
        self._reader.refreshed = {**(self._reader.refreshed or {}), **joins}
        return self._reader.read_engines(self._manager)

    def reset_prefix_cache(self) -> None:
        for replica in self._manager.replicas:
            workers.run_to_end(replica.clear_kv_cache, workers.STEP_SECONDS)

    def _sleep_and_send(self) -> None:
        """An engine that may be asleep has dropped its weights, so there is no way back: only a sync wakes it."""
        for tries_left in reversed(range(_TRIES)):
            if self._sleeps and not self._succeeds(self._manager.sleep_replicas, "sleep") and tries_left:
                continue
            if self._succeeds(self._send, "sync"):
                return
            with suppress(Exception):  # the engine's weights come first, checked or not
                self._reader.arm(self._manager)
        raise BrokenJobError("veRL's own sync keeps failing, as the warnings above say, and the engine has no weights")

    def _succeeds(self, call: Callable[[], object], what: str) -> bool:
        started = time.monotonic()
        with self._failures.contained(f"veRL's {what} is tried again"):
            try:
                workers.run_to_end(call, self._deadline)
            except TimeoutError:
                if time.monotonic() - started < self._deadline:  # the call's own error
                    raise
                raise BrokenJobError(f"veRL's own {what} has not returned for {self._deadline:.0f} s") from None
            return True
        return False


@contextmanager
def generation_held(manager: Any) -> Iterator[None]:
    """A sync to engines with devices of their own lets them sample again at its end. That waits for this block's."""
    waiting: dict[int, Callable[[], object]] = {}

    async def later(index: int, resume: Callable[[], object]) -> None:
        waiting[index] = resume

    try:
        with ExitStack() as stack:
            for index, replica in enumerate(manager.replicas if manager.backend != "naive" else ()):
                deferred = functools.partial(later, index, replica.resume_generation)
                stack.enter_context(shadowed(replica, "resume_generation", deferred))
            yield
    finally:
        with ThreadPoolExecutor(max(len(waiting), 1)) as together:
            list(together.map(workers.run_to_end, waiting.values()))


def servers_of(manager: Any) -> dict[str, Any]:
    """A run can have several managers, each with engines of its own."""
    return {f"engine {replica.replica_rank}": replica.server_handle for replica in manager.replicas}
