"""Puts back, in a running worker, the settings of veRL's that start-up replaced for a feature.

Closing `undo` replaces them again.
"""

from contextlib import ExitStack
from typing import Any

from tim_adapters.verl import compat
from tim_adapters.verl.settings.alignment import REPLACED
from tim_plugin.hf.structure import whole_models


def stop_verl_replay(process: Any, undo: ExitStack) -> None:
    """Stops veRL's R3 on Megatron, where the launch did not ask for it."""
    if not _was_replaced(process, "router_replay"):
        return
    from verl.utils.megatron.router_replay_patch import RouterReplay

    for owner in (compat.actor_worker(process), *compat.backends(process, "actor")):
        set_until_undone(owner, "enable_routing_replay", False, undo)
    RouterReplay.clear_global_indices()
    RouterReplay.clear_global_router_replay_action()


def restore_fused_kernel(process: Any, undo: ExitStack) -> None:
    """This applies where the float32 head took its place.

    With neither, whole logits might not fit. Megatron's stays as built.
    """
    if not _was_replaced(process, "use_fused_kernels"):
        return
    from verl.models.transformers.monkey_patch import patch_forward_with_backends

    for backend in (*compat.backends(process, "actor"), *compat.backends(process, "ref")):
        config = backend.engine_config
        if config.use_fused_kernels or config.strategy == "megatron":
            continue
        if config.strategy.startswith("fsdp"):  # VeOmni's models have the kernel built in
            model = whole_models(backend.module)[0]
            kernel = (backend.model_config.fused_kernel_options or {}).get("impl_backend")
            undo.callback(setattr, type(model), "forward", type(model).forward)
            patch_forward_with_backends(model, True, kernel)
        set_until_undone(config, "use_fused_kernels", True, undo)


def set_until_undone(owner: object, name: str, value: object, undo: ExitStack) -> None:
    if getattr(owner, name) != value:
        undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


def _was_replaced(process: Any, setting: str) -> bool:
    config = getattr(compat.actor_worker(process), "config", {})
    return setting in config.get(REPLACED, {})
