"""Switches alignment and exact mode on in a training worker."""

from typing import Any

from tim_adapters.verl import compat
from tim_plugin.config import parse_config
from tim_plugin.data.routes import RouteLayout
from tim_plugin.data.tally import Sums, merge


def install(process: Any, block: object, layout: RouteLayout | None, replays_sets: bool) -> None:
    """The reference policy gets everything but the routes."""
    tim, process.tim_aligned = parse_config(block), []
    for role in ("actor", "ref"):
        for backend in compat.backends(process, role):
            if backend.engine_config.strategy == "megatron":
                from tim_adapters.verl.actor import megatron

                process.tim_aligned.append(megatron.install(backend, tim, layout, is_reference=role == "ref"))
            else:
                from tim_adapters.verl.actor.fsdp import AlignedFsdp

                replay = tim.routing_replay and role == "actor"
                process.tim_aligned.append(AlignedFsdp(backend, replay, tim.fp32_lm_head, replays_sets, tim.exact))


def drain(process: Any) -> Sums:
    return merge(each.drain() for each in getattr(process, "tim_aligned", ()))
