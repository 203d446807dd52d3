"""Checks a recipe against TRL's own settings."""

import os

import trl

from tim_adapters.versions import require_release
from tim_plugin import TimConfig, TimError
from tim_plugin.config.recipes import refuse_keys
from tim_plugin.guard.notices import load_hook

SUPPORTED_TRL = ("1.20", "1.21")
_UNSUPPORTED = {
    "routing_replay": "it does not ask vLLM for routes",
    "sampling_replay": "it passes vLLM's kept tokens to its own loss, where vLLM returns them",
    "fp32_router": "it has no hook into both sides' routers",
    "match_quantization": "it sends vLLM no quantised weights",
    "fp16": "use GRPOConfig's own fp16",
    "score_centering": "it does not ask vLLM for top log-probs",
    "exact": "it samples with vLLM",
    "losses": "it has no registry of losses",
    "diagnose": "only veRL's engines and workers can be asked during a run",
    "agent": "use `tim proxy` from a rollout_func",
}


def check(config: TimConfig, args: trl.GRPOConfig | None, has_rollout_func: bool) -> None:
    require_release("TRL", trl.__version__, *SUPPORTED_TRL)
    refuse_keys(config, "TRL", _UNSUPPORTED)
    if config.on_incident:
        load_hook(config.on_incident)
    if not has_rollout_func and not (args and args.use_vllm):
        raise TimError("TRL keeps the rollout's log-probs only with use_vllm=True or a rollout_func. Set one of them")
    if args is None:
        return
    if "opsm" in config.corrections and args.off_policy_mask_threshold is not None:
        raise TimError("opsm and TRL's off_policy_mask_threshold would both mask sequences. Set the latter to None")
    conflicts = {
        "a vLLM server, whose head cannot be set from here": args.use_vllm and args.vllm_mode != "colocate",
        "cast_lm_head_to_fp32, which it replaces": args.cast_lm_head_to_fp32,
        "DeepSpeed": args.deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true",
    }
    for what, applies in conflicts.items():
        if applies and config.fp32_lm_head:
            raise TimError(f"fp32_lm_head does not work with {what}. Change that, or take it out of the recipe")
