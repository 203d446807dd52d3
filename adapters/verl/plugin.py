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


def _attach(trainer: object, config: DictConfig, hooks: str) -> None:
    if OmegaConf.is_dict(config) and config.get("tim") is not None:
        from tim_adapters.verl.launch import attach

        attach(trainer, config, hooks)


@patch(f"{compat.V1_TRAINER}.__init__", expects=("config",))
def _build_v1(original: Original, trainer: object, config: DictConfig, *args: object, **kwargs: object) -> None:
    """Always: with a `tim` config, patches the trainer that is being built, whichever subclass it is."""
    _attach(trainer, config, "v1")
    original(trainer, config, *args, **kwargs)


@patch(f"{compat.V0_TRAINER}.__init__", expects=("config",))
def _build_v0(original: Original, trainer: object, config: DictConfig, *args: object, **kwargs: object) -> None:
    """Always: the same for the older trainer."""
    _attach(trainer, config, "v0")
    original(trainer, config, *args, **kwargs)


built_in.register()
OmegaConf.register_new_resolver(PRESENCE_CHECK, _same_version, replace=True)
for each in (_build_v1, _build_v0):
    each.install_on_import(optional=True)  # `launch` refuses a veRL that it does not fit
if compat.on_cpu():
    from tim_adapters.verl.cpu.install import install

    install()
