"""The `verl.plugins` entry point, imported in every process that imports veRL.

It imports none of veRL's heavy modules, and changes nothing in a run without a `tim` config.
"""

from omegaconf import DictConfig, OmegaConf

from tim_adapters.patch import Original, patch
from tim_adapters.verl import compat
from tim_adapters.verl.engines import built_in
from tim_adapters.verl.fields import PRESENCE_CHECK


def _same_version(launched: object) -> str:
    from tim_adapters.verl.workers import plugin_version, require_version

    require_version(str(launched), "the trainer", *plugin_version(None))
    return str(launched)


def _build(
    hooks: str, original: Original, trainer: object, config: DictConfig, *args: object, **kwargs: object
) -> None:
    """Always: with a `tim` config, patches the trainer that is being built, whichever subclass it is."""
    if OmegaConf.is_dict(config) and config.get("tim") is not None:
        from tim_adapters.verl.launch import attach

        attach(trainer, config, hooks)
    original(trainer, config, *args, **kwargs)


built_in.register()
OmegaConf.register_new_resolver(PRESENCE_CHECK, _same_version, replace=True)
for hooks, trainer in (("v1", compat.V1_TRAINER), ("v0", compat.V0_TRAINER)):
    # Optional, since `launch` refuses a veRL that it does not fit.
    patch(f"{trainer}.__init__", expects=("config",))(_build).install_on_import(hooks, optional=True)
if compat.on_cpu():
    from tim_adapters.verl.cpu.install import install

    install()
