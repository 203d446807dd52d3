"""Registers the CPU platform and engines with veRL, each when veRL imports the module that needs it."""

import importlib
import operator
import os
from pathlib import Path

import ray
import wrapt

from tim_adapters.patch import Original, patch
from tim_adapters.verl import compat
from tim_adapters.verl.cpu import no_registry

# veRL's own 2 s is longer than a whole step here, and no setting changes it.
_POLL_SECONDS = 0.1


def install() -> None:
    if compat.has_platforms():
        from verl.plugin.platform import PlatformRegistry

        from tim_adapters.verl.cpu.platform import CpuPlatform

        PlatformRegistry.register(platform="cpu")(CpuPlatform)
    else:
        no_registry.install()
    for change in (_init_process_group, _copy_snapshot, _poll_quickly, _pad_without_flash_attention):
        change.install_on_import()
    wrapt.register_post_import_hook(lambda _: importlib.import_module(f"{__package__}.fsdp"), "verl.workers.engine")
    wrapt.register_post_import_hook(
        lambda _: importlib.import_module(f"{__package__}.weight_transfer"), "verl.checkpoint_engine"
    )


@patch("torch.distributed:init_process_group", expects=("backend", "init_method"))
def _init_process_group(original: Original, backend: str | None = None, *args: object, **kwargs: object) -> None:
    """CPU platform: uses plain gloo, and ranks meet through a file."""
    if ray.is_initialized() and "MASTER_PORT" in os.environ and not args and not kwargs.get("init_method"):
        # torch's TCP rendezvous sends a DNS query for its own address. On one machine, a file does as well.
        folder = ray._private.worker._global_node.get_session_dir_path()
        kwargs["init_method"] = Path(folder, f"rendezvous-{os.environ['MASTER_PORT']}").as_uri()
    # veRL asks for "cpu:gloo,DEVICE:BACKEND", and torch refuses a device that is named twice.
    return original("gloo" if backend == "cpu:gloo,cpu:gloo" else backend, *args, **kwargs)


@patch(compat.FSDP_SNAPSHOT, expects=("model",))
def _copy_snapshot(original: Original, model: object) -> object:
    """CPU platform: copies the old policy, which `.cpu()` does not, so that it stays behind the updates."""
    state, spec = original(model)
    return {name: (values.clone(), placement) for name, (values, placement) in state.items()}, spec


@patch(f"{compat.REPLAY_BUFFER}.__init__", expects=("poll_interval",))
def _poll_quickly(original: Original, *args: object, **kwargs: object) -> None:
    """CPU platform: looks for finished rollouts more often."""
    original(*args, **{"poll_interval": _POLL_SECONDS} | kwargs)


@patch(compat.PADDING_FUNCTIONS, expects=())
def _pad_without_flash_attention(original: Original) -> tuple[object, ...]:
    """CPU platform: packs rows with transformers' functions, where veRL before 0.9.1 insists on FlashAttention's."""
    try:
        return original()
    except ImportError:
        from transformers.modeling_flash_attention_utils import _pad_input, _unpad_input

        return operator.getitem, _pad_input, None, _unpad_input  # the third, einops' rearrange, serves no FSDP run
