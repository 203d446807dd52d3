"""Switches routing_replay and fp32_lm_head on in one of veRL's Megatron backends."""

from dataclasses import dataclass
from typing import Any

from tim_adapters.verl.actor.megatron_head import use_fp32_head
from tim_adapters.verl.actor.megatron_routes import Replay
from tim_plugin import TimConfig, TimError
from tim_plugin.data.routes import RouteLayout


@dataclass(frozen=True)
class Handle:
    replay: Replay | None

    def drain(self) -> dict[str, float]:
        """This rank's counts of sites since the last call. Empty for a backend that does not replay."""
        return {} if self.replay is None else self.replay.drain()


def install(backend: Any, tim: TimConfig, layout: RouteLayout | None, *, is_reference: bool) -> Handle:
    """Patch an initialised `MegatronEngineWithLMHead`. Others in the process stay as they are."""
    if tim.fp32_lm_head:
        use_fp32_head(backend)
    if is_reference or not tim.routing_replay:
        return Handle(None)
    if layout is None:
        raise TimError("routing_replay is on, but the model has no MoE layers. Switch it off")
    return Handle(Replay(backend, layout))
