"""Runs plugin code inside veRL's Ray actors."""

import asyncio
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import ray
from ray.actor import ActorHandle

from tim_plugin import TimError, __version__

Answer = TypeVar("Answer")
# Reading a large model's weights takes seconds. Past this, the engine is stuck.
_PATIENCE_SECONDS = 300


def call_each(actors: Sequence[ActorHandle], function: Callable[..., Answer], *args: object) -> list[Answer]:
    """`function(actor instance, *args)` in each actor's process."""
    return ray.get([actor.__ray_call__.remote(on_own_device, function, *args) for actor in actors])


def on_own_device(process: object, function: Callable[..., Answer], *args: object) -> Answer:
    """The current device belongs to a thread, and in a worker with async methods Ray makes this call on another than
    theirs. Where Ray leaves all devices visible, that thread would be on device 0, and not the one that veRL chose."""
    from verl.single_controller.base import Worker
    from verl.utils.device import get_torch_device
    from verl.utils.ray_utils import ray_noset_visible_devices

    if isinstance(process, Worker) and ray_noset_visible_devices():
        get_torch_device().set_device(int(os.environ["LOCAL_RANK"]))
    return function(process, *args)


def in_server_loop(server: Any, ask: Callable[..., Any], *args: object) -> Any:
    """`await ask(server, *args)`. Ray runs this outside the event loop that the engine's client belongs to."""
    loop = server._server_task.get_loop()
    return asyncio.run_coroutine_threadsafe(ask(server, *args), loop).result(_PATIENCE_SECONDS)


def plugin_version(_: object) -> tuple[str, str]:
    return socket.gethostname(), __version__


def require_version(expected: str, role: str, host: str, found: str) -> None:
    if found != expected:
        raise TimError(
            f"{role} on {host} has tim-plugin {found}, but the run was launched with {expected}. "
            "Install the same version on every node."
        )


def confirm_versions(actors_by_role: Mapping[str, Sequence[ActorHandle]]) -> None:
    for role, actors in actors_by_role.items():
        try:
            # Not by `call_each`, whose helper another version of the plugin may lack.
            answers = ray.get([actor.__ray_call__.remote(plugin_version) for actor in actors])
        except ray.exceptions.RayTaskError as error:
            raise TimError(f"a {role} cannot import tim-plugin. Install it on every node. {error}") from None
        for host, found in answers:
            require_version(__version__, f"a {role}", host, found)
