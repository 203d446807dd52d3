"""The `verl.plugins` entry point, imported in every process that imports veRL.

It imports none of veRL's heavy modules, and changes nothing in a run without a `tim` config.
"""

import os
import socket
from typing import Any

from omegaconf import DictConfig, OmegaConf

from tim_adapters.patch import Original, patch
from tim_adapters.sglang import EXACT_ADAPTER
from tim_adapters.verl import compat
from tim_adapters.verl.engines import built_in
from tim_adapters.verl.fields import PRESENCE_CHECK

# Of this process: the `tim` blocks that it has read, and the ids of the trainers that it has attached to.
_blocks: list[object] = []
_attached: set[int] = set()


def _same_version(launched: object, *, _root_: DictConfig) -> str:
    from tim_adapters.verl.workers import require_version
    from tim_plugin import __version__

    require_version(str(launched), "the trainer", socket.gethostname(), __version__)
    _blocks[:] = [_root_.get("tim")]
    return str(launched)


def _asks(config: object) -> bool:
    return isinstance(config, DictConfig) and config.get("tim") is not None


def _attach(trainer: object, config: DictConfig, hooks: str) -> None:
    from tim_adapters.verl.launch import attach

    attach(trainer, config, hooks)
    _attached.add(id(trainer))


@patch(compat.RUN_PPO, expects=("config",))
def _run_ppo(original: Original, config: DictConfig, *args: object, **kwargs: object) -> object:
    """Always: checks a `tim` config that has not come through Hydra's command line, before Ray starts."""
    if _asks(config) or compat.on_cpu():
        from tim_adapters.verl.launch import launch

        launch(config, compat.on_cpu())
    return original(config, *args, **kwargs)


def _build(
    hooks: str, original: Original, trainer: object, config: DictConfig, *args: object, **kwargs: object
) -> None:
    """Always: with a `tim` config, patches the trainer that is being built, whichever subclass it is."""
    if _asks(config):
        _attach(trainer, config, hooks)
    original(trainer, config, *args, **kwargs)


@patch(f"{compat.SEPARATE_TRAINER}._init_resource_pools", expects=())
def _build_separate(original: Original, trainer: Any) -> None:
    """Always: with a `tim` config, patches a one-step-off or fully-async trainer, which skip the base `__init__`."""
    if _asks(trainer.config) and id(trainer) not in _attached:
        _attach(trainer, trainer.config, "fully_async" if "async_training" in trainer.config else "one_step_off")
    original(trainer)


@patch(f"{compat.SEPARATE_TRAINER}._create_worker_classes", expects=())
def _build_rollouter(original: Original, rollouter: Any) -> None:
    """Always: with a `tim` config, derives the engines' settings in the fully-async rollouter's own copy of it."""
    if _asks(rollouter.config) and id(rollouter) not in _attached:
        from tim_adapters.verl.launch import settle

        settle(rollouter.config, quiet=True)
        _attached.add(id(rollouter))
    original(rollouter)


@patch(f"{compat.RESOURCE_POOLS}.create_resource_pool", expects=())
def _require_trainer(original: Original, *args: object, **kwargs: object) -> object:
    """Always: ends a run whose `tim` config has reached no trainer by the time that workers are placed."""
    if _blocks and not _attached:
        from tim_adapters.verl.launch import refuse_unknown_trainer

        refuse_unknown_trainer(_blocks.pop())
    return original(*args, **kwargs)


built_in.register()
OmegaConf.register_new_resolver(PRESENCE_CHECK, _same_version, replace=True)
# Optional, since a run without a `tim` config needs none of them. One with it is stopped by `_require_trainer`.
for hooks, trainer in (("v1", compat.V1_TRAINER), ("v0", compat.V0_TRAINER)):
    patch(f"{trainer}.__init__", expects=("config",))(_build).install_on_import(hooks, optional=True)
for change in (_run_ppo, _build_separate, _build_rollouter, _require_trainer):
    change.install_on_import(optional=True)
if os.environ.get(EXACT_ADAPTER) == "1":
    from tim_adapters.verl.engines import sglang_adapter

    sglang_adapter.install()
if compat.on_cpu():
    from tim_adapters.verl.cpu.install import install

    install()
