"""Registers the CPU platform and engines with veRL, each when veRL imports the module that needs it."""

import functools
import importlib
import os
from pathlib import Path
from types import ModuleType
from typing import Any

import ray
import torch.distributed
import wrapt
from verl.plugin.platform import PlatformRegistry

from tim_adapters.verl.cpu.platform import CpuPlatform

_PACKAGE = "tim_adapters.verl.cpu"


def install() -> None:
    PlatformRegistry.register(platform="cpu")(CpuPlatform)
    torch.distributed.init_process_group = functools.partial(_init_process_group, torch.distributed.init_process_group)
    for module, hook in {
        "verl.workers.engine": lambda _: importlib.import_module(f"{_PACKAGE}.fsdp"),
        "verl.checkpoint_engine": lambda _: importlib.import_module(f"{_PACKAGE}.weight_transfer"),
        "verl.utils.fsdp_utils": _copy_snapshots,
        "verl.trainer.ppo.v1.replay_buffer": _poll_quickly,
    }.items():
        wrapt.register_post_import_hook(hook, module)


def _init_process_group(original: Any, backend: Any = None, *args: Any, **kwargs: Any) -> Any:
    if ray.is_initialized() and "MASTER_PORT" in os.environ and not args and not kwargs.get("init_method"):
        # torch's TCP rendezvous sends a DNS query for its own address. On one machine, a file does as well.
        folder = ray._private.worker._global_node.get_session_dir_path()
        kwargs["init_method"] = Path(folder, f"rendezvous-{os.environ['MASTER_PORT']}").as_uri()
    # veRL asks for "cpu:gloo,DEVICE:BACKEND", and torch refuses a device that is named twice.
    return original("gloo" if backend == "cpu:gloo,cpu:gloo" else backend, *args, **kwargs)


def _copy_snapshots(fsdp_utils: Any) -> None:
    # separate_async keeps the old policy with `.cpu()`. Here that copies nothing, so it would follow every update.
    save = fsdp_utils.fsdp2_sharded_save_to_cpu

    def save_copy(model: Any) -> Any:
        state, spec = save(model)
        return {name: (values.clone(), placement) for name, (values, placement) in state.items()}, spec

    fsdp_utils.fsdp2_sharded_save_to_cpu = save_copy


def _poll_quickly(replay_buffer: ModuleType) -> None:
    # The trainer looks for finished rollouts every 2 s, longer than a whole step here, and no setting changes that.
    buffer = replay_buffer.ReplayBuffer
    buffer.__init__ = functools.partialmethod(buffer.__init__, poll_interval=0.1)
