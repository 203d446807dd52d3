"""Validates a run's `tim` block against the rest of its config, and derives veRL's own settings from it."""

import copy
import importlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from tim_adapters.patch import install_methods
from tim_adapters.verl import compat, plan, ray_setup
from tim_adapters.verl.engines.known import engine_named, require_sync_check, sync_unsupported_reason
from tim_adapters.verl.engines.protocol import is_readable
from tim_adapters.verl.fields import BUILT_IN, PRESENCE_CHECK
from tim_adapters.verl.settings import ROOT, Launch, agent, alignment, auto, conflicts, exact, line, precision, recipe
from tim_plugin import TimConfig, TimError, __version__
from tim_plugin.config import parse_config
from tim_plugin.corrections.registry import LOSSES
from tim_plugin.errors import describe
from tim_plugin.guard.notices import load_hook
from tim_plugin.log import logger

_LAUNCHED = "tim_plugin_version"
_RUNS_WITHOUT = "+tim@tim=%s cannot work in this launch, which runs without the plugin: %s"
_REMOVES_BIAS = "sampling_replay is on, as top-p or top-k biases the ratio. To keep it off: ++tim.sampling_replay=false"
_KEEPS_BIAS = (
    "top-p or top-k biases the ratio old / rollout, and the recipe's correction will act on that bias, since "
    "sampling replay cannot be turned on: %s"
)


def launch(config: DictConfig, on_cpu: bool) -> None:
    """This runs in the launching process, before Ray starts. A second call changes nothing more."""
    if config.get("tim") is not None and not _is_launched(config):
        if _takes_dry_run(config):
            _dry_run(config)
        before = plan.flat_settings(config)
        try:
            _start(config)
        except TimError as error:
            if not (name := _undemanding_recipe(_read_block(config))):
                raise
            logger.warning(_RUNS_WITHOUT, name, error)
            config.tim = None
        else:  # the driver prints the rest of the plan, since only it is sure to have the model
            for text in plan.changes(config, before):
                logger.info(text)
    if on_cpu and "actor_rollout_ref" in config:
        from tim_adapters.verl.cpu.cluster import prepare_cluster

        prepare_cluster(config)
    elif "tim_platform" in config:
        raise TimError("+tim_platform=cpu also needs VERL_PLATFORM=cpu in the environment, which veRL reads at import")


def _takes_dry_run(config: DictConfig) -> bool:
    """Takes the key out of the config, where it is no setting of the run."""
    if not OmegaConf.is_dict(config.tim) or "dry_run" not in config.tim:
        return False
    with open_dict(config):
        is_dry = config.tim.pop("dry_run")
    if not isinstance(is_dry, bool):
        raise TimError(f"tim.dry_run is {is_dry!r}; expected true or false")
    return is_dry


def _dry_run(config: DictConfig) -> NoReturn:
    """Does what the launcher and then the driver would do to the config, and prints the outcome."""
    before = plan.flat_settings(config)
    logger.info(f"tim-plugin {__version__}, in veRL {compat.version()}: a dry run")
    _start(config)
    launch = Launch(config, prepare(config))
    if launch.tim.exact:
        from tim_adapters.verl.trainer.exact import ExactRun

        ExactRun(launch)  # which refuses a model that cannot be exact
    logger.info("\n".join([*plan.plan(launch, before), "Nothing was started. To train, leave out ++tim.dry_run=true"]))
    sys.exit(0)


def _start(config: DictConfig) -> None:
    _require_training_program(config)
    _check_verl()
    # `auto` decides in the driver, where the model is sure to be. Only Ray's environment cannot wait for that.
    block = _read_block(config)
    prepared = copy.deepcopy(config) if "auto" in block else config
    tim = prepare(prepared, in_driver=False)
    _derive_once(config, tim)
    with open_dict(config):
        config.tim = block
        config.ray_kwargs = prepared.ray_kwargs
        # Workers have another working directory.
        config.tim.plugins = [_absolute(name) if name.endswith(".py") else name for name in tim.plugins]
        if tim.agent and ".py:" in (function := str(tim.agent.function)):
            config.tim.agent.function = _absolute(function)
        if tim.on_incident and ".py:" in tim.on_incident:
            config.tim.on_incident = _absolute(tim.on_incident)
        if tim.capture.dir:
            config.tim.capture.dir = _absolute(tim.capture.dir)
        config[_LAUNCHED] = f"${{{PRESENCE_CHECK}:'{__version__}'}}"
    ray_setup.expect_plugin(config)


def _derive_once(config: DictConfig, tim: TimConfig) -> None:
    conflicts.require_known_loss(config)
    if tim.agent:
        agent.derive(config, tim.agent)
    if tim.on_incident:
        load_hook(tim.on_incident)


def prepare(config: DictConfig, in_driver: bool = True, quiet: bool = False) -> TimConfig:
    """Return the run's settings, and change `config` to match them. A second call changes nothing more."""
    block = _read_block(config)
    if not isinstance(chooses := block.pop("auto", False), bool):
        raise TimError(f"tim.auto is {chooses!r}; expected true or false")
    announces = in_driver and not quiet
    launch = Launch(config, parse_config({}))

    def attempt(keys: dict[str, Any]) -> None:
        _apply(copy.deepcopy(config), keys)

    is_biased = recipe.corrects(block) and launch.truncates and "sampling_replay" not in block
    lines = [line("trainer", note) for note in recipe.give_way(launch, block)]
    if chooses:
        block, decisions = auto.choose(launch, block, attempt, in_driver)
        for feature, is_on, reason in decisions:
            lines.append(line("auto", f"{feature:<18} | {'on' if is_on else 'OFF':<3} | {reason}"))
    elif is_biased:
        unsupported_reason = recipe.add_sampling_replay(launch, block, attempt)
        if not unsupported_reason:
            lines.append(line("both", _REMOVES_BIAS))
        elif announces:
            logger.warning(_KEEPS_BIAS, unsupported_reason)
    for text in lines if announces else ():
        logger.info(text)
    return _apply(config, block)


def _apply(config: DictConfig, block: dict[str, Any]) -> TimConfig:
    asks_bypass = block.get("bypass")
    block = dict(block)
    if conflicts.verl_correction(config).get("bypass_mode") and not asks_bypass:
        block |= {"bypass": True, "implied": [*block.get("implied", ()), "bypass"]}
    try:
        tim = parse_config(block)
    except TimError as error:
        if block.get("bypass") and not asks_bypass and "bypass" in str(error):
            raise TimError(f"{error} Bypass is on through algorithm.rollout_correction.bypass_mode.") from None
        raise
    conflicts.refuse(config, tim)
    if (mode := conflicts.loss_mode(config)) in LOSSES and mode not in tim.losses:  # selecting a loss names it
        block["losses"] = {mode: {}}
        tim = parse_config(block)
    _derive(Launch(config, tim))
    if not tim.features:
        _keep_idle_corrections_off(config)

    with open_dict(config):
        config.tim = block
        config.actor_rollout_ref.rollout.calculate_log_probs = True
        if tim.bypass:
            OmegaConf.update(config, "algorithm.rollout_correction.bypass_mode", True, force_add=True)
    return tim


def _keep_idle_corrections_off(config: DictConfig) -> None:
    """veRL's own do nothing without the engine's log-probs, which are about to be switched on only to watch."""
    if config.actor_rollout_ref.rollout.calculate_log_probs:
        return
    for key in ("rollout_is", "rollout_rs"):
        if conflicts.verl_correction(config).get(key):
            config.algorithm.rollout_correction[key] = None
            logger.warning("rollout_correction.%s stays off, since the launch has calculate_log_probs=false.", key)


def settle(config: DictConfig, quiet: bool = False) -> TimConfig:
    """This runs in a process that is about to start workers.

    A program that starts Ray by itself has passed no `launch`.
    """
    is_launched = _is_launched(config)
    if not is_launched:
        _check_verl()
    tim = prepare(config, quiet=quiet)
    if not is_launched:
        _derive_once(config, tim)
    ray_setup.pass_on_variables(config)
    return tim


def attach(trainer: object, config: DictConfig, hooks: str) -> None:
    """This runs in the driver, as a trainer is built. `hooks` names the module in `trainer` that fits it."""
    from tim_adapters.verl.trainer.driver import Driver

    before = plan.flat_settings(config)
    launch = Launch(config, settle(config))
    try:
        logger.info("\n".join(plan.plan(launch, before)))
    except Exception as error:  # the plan only informs
        logger.warning("The plan of this launch cannot be shown: %s", describe(error))
    driver = Driver(launch)
    install_methods(importlib.import_module(f"{__package__}.trainer.{hooks}").Hooks(trainer, driver), on=trainer)


def refuse_unknown_trainer(block: object) -> None:
    reason = (
        f"this program's trainer is not built through the `__init__` of a trainer that the plugin knows in veRL "
        f"{compat.version()}"
    )
    if not (isinstance(block, DictConfig) and (name := _undemanding_recipe(block))):
        raise TimError(f"the tim config would have no effect: {reason}. Subclass RayPPOTrainer, and call its __init__")
    logger.warning(_RUNS_WITHOUT, name, reason)


def _undemanding_recipe(block: Mapping[Any, Any]) -> str | None:
    """Returns `auto` or `monitor`, if the block holds no more than that. Any other key asks for something."""
    keys = {key for key in block if key not in ("plugins", "repair") or block[key]}
    if keys == {"auto"} and block["auto"] is True:
        return "auto"
    return None if keys else "monitor"


def _derive(launch: Launch) -> None:
    if launch.tim.fp16:
        precision.derive_fp16(launch)
    if launch.tim.exact:  # before the rest, since it may choose the engine
        exact.derive(launch)
    if OmegaConf.is_missing(launch.get("rollout"), "name"):
        raise TimError(f"no rollout engine is chosen. Set {ROOT}.rollout.name to vllm, sglang or {BUILT_IN}")
    engine = engine_named(launch.get("rollout.name"))
    engine.configure(launch)
    alignment.derive(launch, engine.records_sets(launch))
    if launch.tim.fp32_router:
        precision.derive_router(launch)
    if launch.tim.match_quantization:
        precision.derive_match(launch, engine.scheme(launch))
    if reason := sync_unsupported_reason(launch):
        require_sync_check(launch.tim, reason)
    if is_readable(engine, launch):
        engine.enable_reading(launch)


def _read_block(config: DictConfig) -> dict[str, Any]:
    if not OmegaConf.is_dict(config.tim):
        raise TimError(
            f"tim is {config.tim!r}; expected a recipe's settings. Choose one with +tim@tim=NAME (`tim recipes`)"
        )
    try:
        block: Any = OmegaConf.to_container(config.tim, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise TimError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    # A recipe file may keep its `tim:` heading. Hydra then nests it, below any overrides from the command line.
    if isinstance(block.get("tim"), dict):
        block = OmegaConf.to_container(OmegaConf.merge(block.pop("tim"), block))
    return block


def _is_launched(config: DictConfig) -> bool:
    return _LAUNCHED in list(config)  # `in config` would resolve it


def _check_verl() -> None:
    if refusal := compat.SUPPORT.refusal(compat.version()):
        raise TimError(refusal)
    if warning := compat.SUPPORT.warning(compat.version()):
        logger.warning(warning)


def _require_training_program(config: DictConfig) -> None:
    main = getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", "")
    if (main.startswith("verl.") and main not in compat.ENTRY_POINTS) or "actor_rollout_ref" not in config:
        raise TimError(
            f"the tim config would have no effect in {main or 'this program'}. Use `python -m verl.trainer.main_ppo`"
        )


def _absolute(path: str) -> str:
    # Escaped, since OmegaConf would read "${" in a folder's name as an interpolation.
    return str(Path(path).expanduser().absolute()).replace("${", r"\${")
