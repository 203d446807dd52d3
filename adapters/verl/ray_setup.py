"""Gets the plugin, and the variables that switch it on in an engine, into Ray's workers."""

import os
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import ray
from omegaconf import DictConfig, OmegaConf
from ray.runtime_env import RuntimeEnv

from tim_adapters.patch import Original, patch
from tim_adapters.verl.workers import wait

_RUNTIME_ENV = "ray_kwargs.ray_init.runtime_env"


def expect_plugin(config: DictConfig) -> None:
    """This runs in the launcher.

    Under `py_executable`, as in veRL's examples, the workers may have another environment.
    """
    if command := OmegaConf.select(config, f"{_RUNTIME_ENV}.py_executable"):
        _init.install(command)


@patch("ray:init", expects=())
def _init(command: str, original: Original, *args: object, **kwargs: object) -> object:
    """With a `tim` config and Ray's `py_executable`: ends the launch if a worker lacks the plugin."""
    context = original(*args, **kwargs)

    def look() -> tuple[bool, str]:  # local, so that Ray sends its code and not its name
        return find_spec("tim_plugin") is not None, sys.prefix

    is_found, environment = wait([ray.remote(num_cpus=0)(look).remote()])[0]
    if not is_found:
        sys.exit(
            f"tim-plugin: Ray starts its workers with `{command}`, whose environment {environment} lacks the plugin. "
            f"On every node, run `uv pip install --python {environment} PATH/TO/tim-plugin`"
        )
    return context


def pass_on_variables(config: DictConfig) -> None:
    """This runs in a driver.

    Where Ray was started without the plugin's variables, the actors made from here get them.
    """
    wanted = OmegaConf.select(config, f"{_RUNTIME_ENV}.env_vars") or {}
    missing = {name: value for name, value in wanted.items() if name.startswith("TIM_") and name not in os.environ}
    if missing and ray.is_initialized():
        _create_actor.install(missing)


@patch("ray.actor:ActorClass._remote", expects=())
def _create_actor(variables: Mapping[str, str], original: Original, *args: object, **options: Any) -> object:
    """In a program that started Ray by itself: gives each actor the variables that switch on the engines' hooks."""
    environment = dict(options.get("runtime_env") or {})
    environment["env_vars"] = {**variables, **environment.get("env_vars", {})}
    return original(*args, **options | {"runtime_env": RuntimeEnv(**environment)})
