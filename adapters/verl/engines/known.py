"""The engines that the plugin knows, by `rollout.name`."""

from tim_adapters.verl.engines.built_in.engine import BuiltIn
from tim_adapters.verl.engines.protocol import Engine
from tim_adapters.verl.engines.sglang import Sglang
from tim_adapters.verl.engines.vllm import Vllm
from tim_adapters.verl.fields import BUILT_IN
from tim_adapters.verl.settings import Launch
from tim_plugin import TimConfig, TimError
from tim_plugin.hf.quantization import Scheme


class Unknown(Engine):
    """Any other that is registered with veRL."""


_ENGINES: dict[str, Engine] = {"vllm": Vllm(), "sglang": Sglang(), BUILT_IN: BuiltIn()}


def engine_named(name: str) -> Engine:
    return _ENGINES.get(name, Unknown())


def sync_unsupported_reason(launch: Launch) -> str | None:
    """Returns why this run's weight syncs cannot be checked."""
    return engine_named(launch.get("rollout.name")).sync_unsupported_reason(launch)


def sync_scheme(launch: Launch) -> Scheme | None:
    """Returns how the engine quantises what a sync sends it.

    None if it does not, or if the plugin does not know how.
    """
    try:
        return engine_named(launch.get("rollout.name")).scheme(launch)
    except TimError:
        return None


def require_sync_check(tim: TimConfig, reason: str) -> None:
    if tim.guard == "stop":
        raise TimError(f"tim.guard=stop has to check each weight sync, but {reason}. Set ++tim.guard=warn")
