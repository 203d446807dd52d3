"""Makes the recipes a Hydra config group, and checks a veRL launch before Ray starts.

Hydra finds this file by itself, so it still runs when veRL has swallowed a failure of the entry point. For the same
reason it imports the rest of the plugin only once a launch asks for it.
"""

import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hydra._internal.hydra import Hydra
from hydra.core.config_store import ConfigStore
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

_ENTRY_POINT = "tim_adapters.verl.plugin"


class TimLaunch(SearchPathPlugin):
    def manipulate_search_path(self, search_path: Any) -> None:
        store = ConfigStore.instance()
        for group, package, paths in (
            ("tim", None, _data_files("tim_recipes", "*.yaml")),
            ("tim_platform", "_global_", _data_files("tim_adapters", "verl/cpu/cpu.yaml")),
        ):
            for path in paths:
                store.store(path.stem, OmegaConf.load(path), group=group, package=package, provider="tim-plugin")
        if "verl" in sys.modules:
            for name in ("run", "multirun"):
                method = getattr(Hydra, name)
                if not hasattr(method, "checks_tim"):
                    setattr(Hydra, name, _with_check(method))


def _data_files(package: str, pattern: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    folders = spec.submodule_search_locations if spec else None
    return [path for folder in folders or () for path in Path(folder).glob(pattern)]


def _with_check(run: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run)
    def checked_run(self: Any, config_name: Any, task_function: Callable[[Any], Any], *args: Any, **kwargs: Any) -> Any:
        @functools.wraps(task_function)
        def task(config: Any) -> Any:
            _check(config)
            return task_function(config)

        return run(self, config_name, task, *args, **kwargs)

    checked_run.checks_tim = True  # type: ignore[attr-defined]
    return checked_run


def _check(config: Any) -> None:
    if not OmegaConf.is_dict(config):
        return
    on_cpu = os.environ.get("VERL_PLATFORM", "").strip().lower() == "cpu"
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
