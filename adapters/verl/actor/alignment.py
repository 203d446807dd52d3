"""Switches alignment on in each kind of worker, and checks from what runs that it took effect."""

import copy
import os
from typing import Any
from uuid import uuid4

import ray
import torch
from omegaconf import DictConfig

from tim_adapters import vllm
from tim_adapters.verl import workers
from tim_adapters.verl.engines import sglang as sglang_routes
from tim_adapters.verl.settings import alignment as alignment_settings
from tim_plugin import TimConfig, TimError
from tim_plugin.align.head_check import log_probs_are_float32
from tim_plugin.config import parse_config
from tim_plugin.data.routes import RouteLayout
from tim_plugin.data.tally import Sums, merge
from tim_plugin.hf.routers import route_layout

_PROBE_TOKENS = 24


def find_layout(config: DictConfig) -> RouteLayout:
    return route_layout(skeleton(config))


def skeleton(config: DictConfig) -> Any:
    """The model without its weights, so that one which will not do is refused before any worker starts."""
    from verl.utils.config import omega_conf_to_dataclass
    from verl.utils.model import get_hf_auto_model_class

    model = omega_conf_to_dataclass(config.actor_rollout_ref.model)
    with torch.device("meta"):
        return get_hf_auto_model_class(model.hf_config).from_config(
            copy.deepcopy(model.hf_config), attn_implementation="eager", trust_remote_code=model.trust_remote_code
        )


def install_trainer(process: Any, block: dict[str, Any], layout: RouteLayout | None, replays_sets: bool) -> None:
    """In a training worker's process. The reference policy gets everything but the routes."""
    tim, process.tim_engines = parse_config(block), []
    for worker in process.worker_dict.values():
        for role in ("actor", "ref"):
            engine, is_reference = getattr(getattr(worker, role, None), "engine", None), role == "ref"
            if engine is None:
                continue
            if engine.engine_config.strategy == "megatron":
                from tim_adapters.verl.actor import megatron as megatron_engine

                process.tim_engines.append(megatron_engine.install(engine, tim, layout, is_reference=is_reference))
            else:
                from tim_adapters.verl.actor.fsdp import AlignedEngine

                replay = tim.routing_replay and not is_reference
                process.tim_engines.append(AlignedEngine(engine, replay, tim.fp32_lm_head, replays_sets, tim.exact))


def drain_trainer(process: Any) -> Sums:
    return merge(engine.drain() for engine in getattr(process, "tim_engines", ()))


def install_servers(servers: list[Any], config: DictConfig, tim: TimConfig) -> None:
    rollout = config.actor_rollout_ref.rollout
    if rollout.name == alignment_settings.BUILT_IN:
        ray.get([server.align.remote(tim.fp32_lm_head, tim.sampling_replay) for server in servers])
    if rollout.name == "sglang" and rollout.enable_rollout_routing_replay:
        workers.call_each(servers, sglang_routes.install)
    if rollout.name == "sglang" and tim.sampling_replay:
        workers.call_each(servers, _require_tempered_log_probs)
    if alignment_settings.needs_vllm_plugin(config, tim):
        workers.call_each(servers, _require_vllm_plugin)


def check_server_heads(servers: list[Any], config: DictConfig, tim: TimConfig, tokenizer: Any) -> None:
    """Score a few tokens on each server, which must be awake. A 16-bit head leaves its mark on the log-probs."""
    name = config.actor_rollout_ref.rollout.name
    if not servers or not tim.fp32_lm_head or name == alignment_settings.BUILT_IN:
        return
    prompt = tokenizer.encode(" ".join(map(str, range(_PROBE_TOKENS))))[:_PROBE_TOKENS]
    request = {"prompt_ids": prompt, "sampling_params": {"max_tokens": 1, "prompt_logprobs": 2}}
    for output in ray.get([server.generate.remote(request_id=uuid4().hex, **request) for server in servers]):
        top_two = torch.tensor(output.extra_fields["prompt_logprobs"][:-1], dtype=torch.float64)
        if not log_probs_are_float32(top_two, alignment_settings.folded_temperature(config, tim)):
            raise TimError(
                f"tim.fp32_lm_head is on, but {name}'s log-probs do not come from float32 logits, so only the trainer "
                "would have them. Leave the engine's head unquantised and without LoRA, or set ++tim.fp32_lm_head=false"
            )


def _require_vllm_plugin(_: Any) -> None:
    allowed = os.environ.get("VLLM_PLUGINS", "tim").split(",")
    if os.environ.get(vllm.ENABLE) != "1" or "tim" not in allowed:
        raise TimError(
            f"vLLM did not load tim-plugin. Its server needs {vllm.ENABLE}=1 in Ray's runtime environment, "
            "and 'tim' in VLLM_PLUGINS if that is set."
        )


def _require_tempered_log_probs(_: Any) -> None:
    if os.environ.get("SGLANG_RETURN_ORIGINAL_LOGPROB", "").lower() in ("1", "true"):
        raise TimError(
            "tim.sampling_replay needs log-probs after the temperature. Unset SGLANG_RETURN_ORIGINAL_LOGPROB"
        )
