"""Registers the built-in engine as veRL's rollout `tim`, when veRL imports the modules that list them."""

import importlib
from types import ModuleType

import wrapt

# The engine, as `rollout.name`.
BUILT_IN = "tim"
_ROLLOUT = "tim_adapters.verl.engines.built_in_rollout"


def register() -> None:
    wrapt.register_post_import_hook(_register_adapter, "verl.workers.rollout.base")
    wrapt.register_post_import_hook(_register_replica, "verl.workers.rollout.replica")


def _register_adapter(base: ModuleType) -> None:
    getattr(base, "_ROLLOUT_REGISTRY", {})[BUILT_IN, "async"] = f"{_ROLLOUT}.ServerAdapter"


def _register_replica(replica: ModuleType) -> None:
    if hasattr(replica, "RolloutReplicaRegistry"):  # else an unsupported veRL, which `launch` refuses
        replica.RolloutReplicaRegistry.register(BUILT_IN, lambda: importlib.import_module(_ROLLOUT).Replica)
