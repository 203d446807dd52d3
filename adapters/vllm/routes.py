"""Keeps vLLM's record of routes whole: no kernel goes past it, and no draft model writes to it."""

from typing import Any

from tim_adapters.patch import Original, patch


def install() -> None:
    # Optional, since only some versions have these, and a run without routes needs neither.
    _require_router.install_on_import(optional=True)
    _leave_out_draft.install_on_import(optional=True)
    _accept_draft.install_on_import(optional=True)


@patch(
    "vllm.model_executor.layers.fused_moe.modular_kernel:FusedMoEExperts.is_supported_config",
    expects=("cls", "moe_config"),
)
def _require_router(original: Original, cls: Any, *args: object, **kwargs: object) -> tuple[bool, str | None]:
    """Routes, through `TIM_VLLM=1`: vLLM passes over each MoE kernel that routes by itself and records nothing."""
    from vllm.config import get_current_vllm_config

    # From 0.27 some such kernels do record. From 0.36 vLLM makes this choice itself.
    chooses_itself = hasattr(args[0] if args else kwargs["moe_config"], "require_routing_replay_capture")
    if cls.is_monolithic() and not chooses_itself:
        config = get_current_vllm_config()
        settings = getattr(config, "aux_output_config", config.model_config)
        records = hasattr(cls, "supports_routing_replay_capture") and cls.supports_routing_replay_capture(cls)
        if getattr(settings, "enable_return_routed_experts", False) and not records:
            return False, "kernel does not record the routes that routing replay needs. Leave moe_backend unset"
    return original(cls, *args, **kwargs)


@patch("vllm.v1.worker.gpu_model_runner:GPUModelRunner.init_routed_experts_capturer", expects=())
def _leave_out_draft(original: Original, runner: Any) -> None:
    """Routes, through `TIM_VLLM=1`: before 0.26, a draft model's routes would overwrite the policy's."""
    original(runner)
    policy = set(runner.get_model().modules())
    for layer in runner.compilation_config.static_forward_context.values():
        if layer not in policy and hasattr(getattr(layer, "router", None), "set_capture_fn"):
            layer.router.set_capture_fn(None)


@patch("vllm.config.vllm:VllmConfig._verify_aux_output_compatibility", expects=())
def _accept_draft(original: Original, config: Any) -> None:
    """Routes, through `TIM_VLLM=1`: vLLM 0.36 would refuse a draft model as if it were to record its routes too."""
    if getattr(config.model_config, "runner_type", None) != "draft":
        original(config)
