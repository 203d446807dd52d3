"""The built-in engine as veRL's rollout `tim`, registered when veRL imports the modules that list them."""

import importlib
from types import ModuleType

import wrapt

from tim_adapters.patch import patch
from tim_adapters.verl import compat
from tim_adapters.verl.fields import BUILT_IN

_ROLLOUT = f"{__name__}.rollout"


def register() -> None:
    _add_adapter.install_on_import(optional=True)  # `launch` refuses a veRL that it does not fit
    wrapt.register_post_import_hook(_register_replica, "verl.workers.rollout.replica")


@patch(compat.ROLLOUT_REGISTRY, expects=None)
def _add_adapter(registry: dict[tuple[str, str], str]) -> dict[tuple[str, str], str]:
    """Always: adds the built-in engine, which is unused unless `rollout.name=tim`."""
    registry[BUILT_IN, "async"] = f"{_ROLLOUT}.ServerAdapter"
    return registry


def _register_replica(replica: ModuleType) -> None:
    if hasattr(replica, "RolloutReplicaRegistry"):
        replica.RolloutReplicaRegistry.register(BUILT_IN, lambda: importlib.import_module(_ROLLOUT).Replica)
