"""Switches alignment and exact mode on in a training worker."""

from typing import Any

from tim_adapters.verl import compat
from tim_adapters.verl.actor.draws import Reader
from tim_plugin import TimConfig, TimError
from tim_plugin.align.quantized import match_quantization
from tim_plugin.align.router import use_fp32_router
from tim_plugin.config import parse_config
from tim_plugin.data.routes import RouteLayout
from tim_plugin.data.tally import Sums, merge
from tim_plugin.hf.quantization import Scheme


def install(process: Any, block: object, layout: RouteLayout | None, replays_sets: bool, scheme: Scheme | None) -> None:
    """The reference policy gets everything but the routes. With no switch on, a backend is left as it is."""
    tim, process.tim_aligned = parse_config(block), []
    for role in ("actor", "ref"):
        for backend in compat.backends(process, role):
            if tim.fp16 and role == "actor":
                _require_loss_scaling(backend)
            if backend.engine_config.strategy == "megatron":
                from tim_adapters.verl.actor import megatron

                handle = megatron.install(
                    backend, tim, layout, is_reference=role == "ref", sets=replays_sets, scheme=scheme
                )
                process.tim_aligned.append(handle)
            else:
                process.tim_aligned += _on_fsdp(backend, tim, role == "actor", Reader.of(tim, replays_sets), scheme)


def _on_fsdp(backend: Any, tim: TimConfig, is_actor: bool, reader: Reader, scheme: Scheme | None) -> list[object]:
    if scheme:
        match_quantization(backend.module, scheme)
    if tim.fp32_router:
        use_fp32_router(backend.module)
    if not (tim.routing_replay or tim.fp32_lm_head or tim.exact or reader.sets or reader.centres):
        return []
    from tim_adapters.verl.actor.fsdp import AlignedFsdp

    return [AlignedFsdp(backend, tim.routing_replay and is_actor, tim.fp32_lm_head, reader, tim.exact)]


def _require_loss_scaling(backend: Any) -> None:
    if backend.engine_config.strategy == "megatron":
        scales = backend.optimizer.config.fp16
    else:
        scales = getattr(backend, "scaler", None) is not None and backend.scaler.is_enabled()
    if not scales:
        raise TimError(
            "tim.fp16 is on, but veRL does not scale the loss on this device, so small gradients would vanish. "
            "Set ++tim.fp16=false"
        )


def drain(process: Any) -> Sums:
    return merge(each.drain() for each in getattr(process, "tim_aligned", ()))
