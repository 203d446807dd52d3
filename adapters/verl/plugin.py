"""The `verl.plugins` entry point, imported in every process that imports veRL.

It imports none of veRL's heavy modules, and changes nothing in a run without a `tim` config.
"""

import functools
import importlib
import os
from types import ModuleType
from typing import Any

import wrapt
from omegaconf import OmegaConf

from tim_adapters.verl.engines import built_in

# The launcher leaves an interpolation of this name in the config. Where the entry point did not load, resolving it
# fails with the name, instead of the run going on uncorrected.
PRESENCE_CHECK = "install_tim_plugin_on_every_node"


def _same_version(launched: Any) -> str:
    from tim_adapters.verl.workers import plugin_version, require_version

    require_version(str(launched), "the trainer", *plugin_version(None))
    return str(launched)


def _hook_trainer(class_name: str, hooks_module: str, module: ModuleType) -> None:
    """Give a trainer our hooks as it is built, whichever subclass it is."""
    trainer_class = getattr(module, class_name, None)
    if trainer_class is None:  # an unsupported veRL, which `launch` refuses
        return
    original = trainer_class.__init__

    @functools.wraps(original)
    def __init__(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        if OmegaConf.is_dict(config) and config.get("tim") is not None:
            hooks = importlib.import_module(hooks_module).Hooks
            self.__class__ = type(type(self).__name__, (hooks, type(self)), {})
            self.tim = importlib.import_module("tim_adapters.verl.trainer.driver").Driver(config, hooks)
            if self.tim.settings.exact:
                self.tim_exact = importlib.import_module("tim_adapters.verl.trainer.exact").ExactRun(
                    config, self.tim.settings
                )
        original(self, config, *args, **kwargs)

    trainer_class.__init__ = __init__


built_in.register()
OmegaConf.register_new_resolver(PRESENCE_CHECK, _same_version, replace=True)
wrapt.register_post_import_hook(
    functools.partial(_hook_trainer, "PPOTrainer", "tim_adapters.verl.trainer.v1"), "verl.trainer.ppo.v1.trainer_base"
)
wrapt.register_post_import_hook(
    functools.partial(_hook_trainer, "RayPPOTrainer", "tim_adapters.verl.trainer.v0"), "verl.trainer.ppo.ray_trainer"
)
if os.environ.get("VERL_PLATFORM", "").strip().lower() == "cpu":
    from tim_adapters.verl.cpu.install import install

    install()
