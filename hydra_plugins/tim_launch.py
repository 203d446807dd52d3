"""Makes the recipes a Hydra config group, and checks a veRL launch before Ray starts.

Hydra finds this file by itself, so it still runs when veRL has swallowed a failure of the entry point. For the same
reason it imports the plugin's dependencies only once a launch asks for it.
"""

import functools
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from tim_adapters.patch import Original, patch
from tim_adapters.verl import compat

_HYDRA = "hydra._internal.hydra:Hydra"
_ENTRY_POINT = compat.PLUGIN


class TimLaunch(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        store = ConfigStore.instance()
        for group, package, paths in (
            ("tim", None, _data_files("tim_recipes", "*.yaml")),
            ("tim_platform", "_global_", _data_files("tim_adapters", "verl/cpu/cpu.yaml")),
        ):
            for path in paths:
                store.store(path.stem, OmegaConf.load(path), group=group, package=package, provider="tim-plugin")
        if "verl" in sys.modules:
            _run.install()
            _multirun.install()
        if compat.needs_external_module():
            _compose.install()


def _data_files(package: str, pattern: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    folders = spec.submodule_search_locations if spec else None
    return [path for folder in folders or () for path in Path(folder).glob(pattern)]


@patch(f"{_HYDRA}.run", expects=("config_name", "task_function"))
def _run(
    original: Original, hydra: object, config_name: str, task_function: Original, *args: object, **kwargs: object
) -> object:
    """Whenever veRL is imported: checks a `tim` config before the task starts."""

    @functools.wraps(task_function)
    def task(config: DictConfig) -> object:
        _check(config)
        _check_recipes(hydra, config_name, config)
        try:
            return task_function(config)
        except Exception as error:
            _exit_if_stopped(error)
            raise

    return original(hydra, config_name, task, *args, **kwargs)


_multirun = patch(f"{_HYDRA}.multirun", _run.expects)(_run.replacement)


@patch(f"{_HYDRA}.compose_config", expects=("overrides",))
def _compose(original: Original, *args: object, **kwargs: object) -> DictConfig:
    """veRL 0.8, which reads no entry points: with a `tim` config, loads the plugin here and in Ray's workers."""
    config = original(*args, **kwargs)
    is_verls = OmegaConf.is_dict(config) and "actor_rollout_ref" in config
    if is_verls and (config.get("tim") is not None or compat.on_cpu()):
        importlib.import_module("verl")
        importlib.import_module(_ENTRY_POINT)
        # The first serves a program that starts a local Ray by itself, and the second a cluster.
        key = f"ray_kwargs.ray_init.runtime_env.env_vars.{compat.EXTERNAL_MODULES}"
        modules = compat.with_plugin(OmegaConf.select(config, key) or os.environ.get(compat.EXTERNAL_MODULES))
        os.environ[compat.EXTERNAL_MODULES] = modules
        OmegaConf.update(config, key, modules, force_add=True)
    return config


def _exit_if_stopped(error: BaseException | None) -> None:
    """Each Ray actor that the error has passed through has wrapped it."""
    if "tim_plugin" not in sys.modules:
        return
    from tim_plugin.errors import StoppedError

    while cause := getattr(error, "cause", None):
        error = cause
    if isinstance(error, StoppedError):
        print(f"tim-plugin has stopped the run. {error}", file=sys.stderr)
        sys.exit(error.exit_code)


def _check_recipes(hydra: Any, config_name: str, config: DictConfig) -> None:
    """The composed config does not say whether a null turned anything off, so its parts are read again if need be."""
    if not OmegaConf.is_dict(config) or not OmegaConf.is_dict(config.get("tim")):
        return
    from tim_plugin.config.recipes import Layer, warn_of_bare_keys

    def layers() -> Iterator[Layer]:
        loader = hydra.config_loader
        overrides = list(HydraConfig.get().overrides.task)
        for part in loader.compute_defaults_list(config_name, overrides, RunMode.RUN).defaults:
            if part.package in ("", "tim"):
                settings: Any = OmegaConf.to_container(loader.repository.load_config(part.config_path).config)
                block = settings.get("tim", settings if part.package else None)
                if isinstance(block, dict):
                    yield f"the recipe {part.config_path}", block

    composed: Any = OmegaConf.to_container(config.tim)
    warn_of_bare_keys(layers(), composed)


def _check(config: DictConfig) -> None:
    if not OmegaConf.is_dict(config):
        return
    on_cpu = compat.on_cpu()
    if config.get("tim") is None and not (on_cpu and _ENTRY_POINT in sys.modules) and "tim_platform" not in config:
        return
    loaded = _ENTRY_POINT in sys.modules
    try:
        importlib.import_module(_ENTRY_POINT)
        from tim_adapters.verl.launch import launch
        from tim_plugin import TimError
    except Exception as error:
        sys.exit(
            f"tim-plugin failed to load: {type(error).__name__}: {error}\n"
            f"Reinstall it into this environment. `python -c 'import {_ENTRY_POINT}'` shows the traceback."
        )
    if not loaded:
        sys.exit(
            "tim-plugin is installed, but veRL did not load it. Unset VERL_USE_EXTERNAL_PLUGINS "
            f"(now {os.environ.get('VERL_USE_EXTERNAL_PLUGINS')!r}) or add 'tim' to it; if it is unset, reinstall."
        )
    try:
        launch(config, on_cpu)
    except TimError as error:
        sys.exit(f"tim-plugin: {error}")
