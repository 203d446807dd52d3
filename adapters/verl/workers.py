"""Runs plugin code inside veRL's Ray actors."""

import asyncio
import inspect
import os
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import ray
from ray.actor import ActorHandle

from tim_plugin import TimError, __version__
from tim_plugin.errors import BrokenJobError, describe

Answer = TypeVar("Answer")
# How long the driver waits for a call of each step, such as reading a large model's weights, which takes seconds.
STEP_SECONDS = 120
# The same at start-up, when an actor may still be loading its model or compiling.
START_SECONDS = 1800
_TRIES = 3
# One for the process's life, since cuDNN keeps its compiled plans for each thread.
_CALL_THREAD = ThreadPoolExecutor(1, "tim-call")


def wait(calls: list[Any], seconds: float | None = None) -> list[Any]:
    """Returns the answers.

    Ray runs the calls to an actor in order, so one that is given up cannot overlap with a later one.
    """
    seconds = seconds or START_SECONDS
    try:
        return ray.get(calls, timeout=seconds)
    except ray.exceptions.GetTimeoutError:
        raise _late(seconds) from None


def call_each(
    actors: Sequence[ActorHandle], function: Callable[..., Answer], *args: object, seconds: float | None = None
) -> list[Answer]:
    """Returns `function(actor instance, *args)` in each actor's process."""
    return wait([actor.__ray_call__.remote(on_own_device, function, *args) for actor in actors], seconds)


def errors_of(
    actors: Mapping[int, ActorHandle], function: Callable[..., object], *args: object
) -> dict[int, Exception]:
    """Does what `call_each` does, for a caller that has to know on which ranks it failed.

    A late one has a `TimeoutError`.
    """
    calls = {rank: actor.__ray_call__.remote(on_own_device, function, *args) for rank, actor in actors.items()}
    ray.wait(list(calls.values()), num_returns=len(calls), timeout=START_SECONDS)
    errors: dict[int, Exception] = {}
    for rank, call in calls.items():
        try:
            ray.get(call, timeout=0)
        except ray.exceptions.GetTimeoutError:
            errors[rank] = _late(START_SECONDS)
        except Exception as error:
            errors[rank] = error
    return errors


def on_all_or_none(
    actors: Sequence[ActorHandle], change: Callable[[Any], object], undo: Callable[[Any], object]
) -> None:
    """This is for a change without which a rank would wait in another collective than the rest. A failure is raised."""
    ranks = dict(enumerate(actors))
    if not (errors := errors_of(ranks, change)):
        return
    for rank, error in retried(ranks, undo).items():
        if not isinstance(error, TimeoutError):  # a late call still comes before veRL's next one
            raise BrokenJobError(f"training rank {rank} cannot be restored to its earlier state: {describe(error)}")
    raise next(iter(errors.values()))


def retried(actors: Mapping[int, ActorHandle], function: Callable[[Any], object]) -> dict[int, Exception]:
    """Returns the errors of the ranks on which a call fails several times over."""
    for _ in range(_TRIES):
        errors = errors_of(actors, function)
        actors = {rank: actors[rank] for rank in errors}
        if not errors:
            break
    return errors


def run_to_end(call: Callable[[], object], seconds: float | None = None) -> None:
    """Runs one of veRL's own calls, which wait without end.

    It may be a coroutine, and an event loop may be running here.
    """
    outcome: Future[object] = Future()

    def run() -> None:
        try:
            result = call()
            outcome.set_result(asyncio.run(result) if inspect.iscoroutine(result) else result)
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # a pool's thread would keep the process from ending
    seconds = seconds or START_SECONDS
    if not futures.wait([outcome], seconds).done:  # before Python 3.11, a future's TimeoutError is another class
        raise _late(seconds)
    outcome.result()


def _late(seconds: float) -> TimeoutError:
    return TimeoutError(f"a worker did not answer within {seconds:.4g} s")


def on_own_device(process: object, function: Callable[..., Answer], *args: object) -> Answer:
    """Returns `function(process, *args)`, on a thread with a whole stack and on the worker's device.

    In an actor with async methods, Ray makes this call on a fiber whose stack is 256 KB, with no guard page. A forward
    pass or a compiler can overrun that, which damages the heap and kills the worker.
    """
    if threading.current_thread() is threading.main_thread():
        return _call_on_device(process, function, *args)
    return _CALL_THREAD.submit(_call_on_device, process, function, *args).result()


def _call_on_device(process: object, function: Callable[..., Answer], *args: object) -> Answer:
    """The current device belongs to a thread. Where Ray leaves all devices visible, a new one would be on device 0."""
    from verl.single_controller.base import Worker
    from verl.utils.device import get_torch_device
    from verl.utils.ray_utils import ray_noset_visible_devices

    if isinstance(process, Worker) and ray_noset_visible_devices():
        get_torch_device().set_device(int(os.environ["LOCAL_RANK"]))
    return function(process, *args)


def in_server_loop(server: Any, ask: Callable[..., Any], *args: object) -> Any:
    """Returns `await ask(server, *args)`. Ray runs this outside the event loop that the engine's client belongs to."""
    loop = server._server_task.get_loop()
    # A late call is not cancelled: the engine's reply has to be read, or it would be taken for that of the next call.
    return asyncio.run_coroutine_threadsafe(ask(server, *args), loop).result(STEP_SECONDS)


def versions_of(actors: Sequence[ActorHandle]) -> list[tuple[str, str | None]]:
    """Returns each actor's host, and the plugin's version there, or None if it cannot be imported."""

    def look(_: object) -> tuple[str, str | None]:  # local, so that Ray sends its code and not its name
        try:
            import tim_plugin
        except ImportError:
            return socket.gethostname(), None
        return socket.gethostname(), tim_plugin.__version__

    return wait([actor.__ray_call__.remote(look) for actor in actors])


def require_version(expected: str, role: str, host: str, found: str) -> None:
    if found != expected:
        raise TimError(
            f"{role} on {host} has tim-plugin {found}, but the run was launched with {expected}. "
            "Install the same version on every node."
        )


def confirm_versions(role: str, versions: Sequence[tuple[str, str | None]]) -> None:
    for host, found in versions:
        if found is None:
            raise TimError(f"a {role} on {host} cannot import tim-plugin. Install it on every node.")
        require_version(__version__, f"a {role}", host, found)
