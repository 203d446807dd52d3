"""Switches alignment and exact mode on and off in a training worker. Neither has a collective."""

import functools
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from tim_adapters.verl import compat
from tim_adapters.verl.actor import stock
from tim_adapters.verl.actor.draws import MetadataReader
from tim_adapters.verl.actor.features import Features
from tim_adapters.verl.actor.replicas import replicas_of
from tim_adapters.verl.engines.exact import logit_mask
from tim_adapters.verl.fields import BUILT_IN
from tim_plugin import TimConfig, TimError
from tim_plugin.align.quantized import match_quantization
from tim_plugin.align.router import use_fp32_router
from tim_plugin.align.shadow import undone_by
from tim_plugin.config import parse_config
from tim_plugin.data.accumulator import Sums, merge
from tim_plugin.data.routes import RouteLayout
from tim_plugin.hf.quantization import Scheme


@dataclass
class _Installed:
    features: Features = field(default_factory=Features)
    counters: list[Any] = field(default_factory=list)
    # Holds those of veRL's own settings that are back in place.
    restored: ExitStack = field(default_factory=ExitStack)


def install(
    process: Any,
    block: object,
    layout: RouteLayout | None,
    replays_sets: bool,
    scheme: Scheme | None,
    engine: str = BUILT_IN,
) -> None:
    """The reference policy gets everything but the routes. It takes the place of any earlier call."""
    tim = parse_config(block)
    earlier = _installed(process)
    earlier.features.close()
    earlier.restored.close()
    features = Features(tim)
    installed = process.tim_alignment = _Installed(features)
    for role in ("actor", "ref"):
        for backend in compat.backends(process, role):
            if tim.fp16 and role == "actor":
                _require_loss_scaling(backend)
            if backend.engine_config.strategy == "megatron":
                from tim_adapters.verl.actor import megatron

                is_ref = role == "ref"
                handle = megatron.install(
                    backend, tim, layout, is_reference=is_ref, sets=replays_sets, scheme=scheme, features=features
                )
                installed.counters.append(handle)
            else:
                installed.counters += _on_fsdp(backend, tim, role == "actor", replays_sets, scheme, features, engine)
            if role == "actor":
                installed.counters += _loaders(process, backend, layout if tim.routing_replay else None, features)
            if tim.implied:
                features.agree_before_passes(backend)
    features.when_off("routing_replay", functools.partial(stock.stop_verl_replay, process, installed.restored))
    if not (replays_sets or tim.score_centering or tim.exact):  # which need the logits too
        features.when_off("fp32_lm_head", functools.partial(stock.restore_fused_kernel, process, installed.restored))


def uninstall(process: Any) -> None:
    """This is safe after any part of `install`, or none."""
    installed = _installed(process)
    installed.features.close()
    stock.stop_verl_replay(process, installed.restored)
    stock.restore_fused_kernel(process, installed.restored)


def drain(process: Any) -> Sums:
    """Returns this rank's counts of routed sites since the last call, and `fallback/FEATURE` for what has fallen
    back.
    """
    installed = _installed(process)
    return merge(source.drain() for source in (installed.features, *installed.counters))


def features_of(process: Any) -> Features:
    return _installed(process).features


def _installed(process: Any) -> _Installed:
    return vars(process).setdefault("tim_alignment", _Installed())


def _on_fsdp(
    backend: Any, tim: TimConfig, is_actor: bool, sets: bool, scheme: Scheme | None, features: Features, engine: str
) -> list[object]:
    if scheme:
        with features.starting("match_quantization") as undo, undone_by(undo, backend.module):
            match_quantization(backend.module, scheme)
    if tim.fp32_router:
        with features.starting("fp32_router") as undo, undone_by(undo, backend.module):
            use_fp32_router(backend.module)
    if not (tim.routing_replay or tim.fp32_lm_head or tim.exact or sets or tim.score_centering):
        return []
    from tim_adapters.verl.actor.fsdp import AlignedFsdp

    reader = MetadataReader.of(tim, sets, backend, features)
    mask = logit_mask(engine, backend.model_config) if tim.exact else None
    return [AlignedFsdp(backend, tim.routing_replay and is_actor, tim.fp32_lm_head, reader, tim.exact, features, mask)]


def _loaders(process: Any, backend: Any, layout: RouteLayout | None, features: Features) -> list[object]:
    """They come after the features, whose patches then see a loaded micro-batch."""
    from tim_adapters.verl.actor.loader import FsdpLoader, MegatronLoader

    if getattr(backend.engine_config, "dynamic_context_parallel", False):  # which makes up micro-batches of its own
        return []
    if backend.engine_config.strategy == "megatron":
        return [MegatronLoader(backend, layout, features, replicas_of(process))]
    return [FsdpLoader(backend, layout, features, replicas_of(process))]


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
