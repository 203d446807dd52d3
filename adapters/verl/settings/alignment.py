"""Derives veRL's and the engines' settings from the three alignment switches, or refuses the combination."""

from typing import Any

from omegaconf import DictConfig, OmegaConf

from tim_adapters import vllm
from tim_adapters.verl.compat import BUILT_IN
from tim_adapters.verl.settings import exact as exact_settings
from tim_plugin import TimConfig, TimError
from tim_plugin.errors import suggest
from tim_plugin.hf.precision import QUANTIZATIONS

SWITCHES = ("routing_replay", "fp32_lm_head", "sampling_replay")
_ROOT = "actor_rollout_ref"
_SPECULATIVE = (
    "rollout.engine_kwargs.vllm.speculative_config",
    "rollout.engine_kwargs.sglang.speculative_algorithm",
)
_ROUTES, _HEAD, _TRANSFORMER = SWITCHES[:1], SWITCHES[1:2], "actor.megatron.override_transformer_config"
# The switches, a setting that they cannot work with, and its values that are harmless.
_MEGATRON_CONFLICTS = (
    (_ROUTES, "actor.megatron.router_replay.mode", ("disabled", "R3")),
    (_ROUTES, "model.use_remove_padding", (True,)),
    (_ROUTES, "actor.megatron.pad_to_length", (False,)),
    (_ROUTES, f"{_TRANSFORMER}.moe_expert_capacity_factor", ("null",)),
    (_HEAD, "model.use_fused_kernels", (False,)),
    (_HEAD, f"{_TRANSFORMER}.defer_embedding_wgrad_compute", (False,)),
    (_ROUTES + _HEAD, "model.mtp.enable", (False,)),
    (_ROUTES + _HEAD, "actor.megatron.dynamic_context_parallel", (False,)),
    (_ROUTES + _HEAD, "actor.megatron.use_megatron_fsdp", (False,)),
)


def replays_sets(config: DictConfig, tim: TimConfig) -> bool:
    """Only the built-in engine returns the tokens that it kept."""
    return tim.sampling_replay and config[_ROOT].rollout.name == BUILT_IN


def folded_temperature(config: DictConfig, tim: TimConfig) -> float:
    """The temperature that the engine applies by itself, by which each request's is therefore divided."""
    rollout = config[_ROOT].rollout
    return float(rollout.temperature) if tim.sampling_replay and rollout.name == "vllm" else 1.0


def needs_vllm_plugin(config: DictConfig, tim: TimConfig) -> bool:
    return config[_ROOT].rollout.name == "vllm" and (tim.fp32_lm_head or folded_temperature(config, tim) != 1)


def derive(config: DictConfig, tim: TimConfig) -> None:
    if tim.exact:  # first, since it chooses the engine
        exact_settings.derive(config, tim)
    if OmegaConf.is_missing(config[_ROOT].rollout, "name"):
        raise TimError(f"no rollout engine is chosen. Set {_ROOT}.rollout.name to vllm, sglang or {BUILT_IN}")
    check_built_in(config[_ROOT].rollout)
    if not any(getattr(tim, switch) for switch in SWITCHES):
        return
    _refuse(config, tim)
    engine, megatron = config[_ROOT].rollout.name, config[_ROOT].actor.strategy == "megatron"
    settings: dict[str, Any] = {}
    if tim.routing_replay:
        settings["rollout.enable_rollout_routing_replay"] = True
        if megatron:
            settings["actor.megatron.router_replay.mode"] = "R3"
    if not megatron and (tim.fp32_lm_head or replays_sets(config, tim)):
        settings["model.use_fused_kernels"] = False  # they read the head's weight themselves; ours take their place
    if engine == "sglang" and tim.fp32_lm_head:
        settings["rollout.engine_kwargs.sglang.enable_fp32_lm_head"] = True
    if engine == "vllm" and tim.sampling_replay:
        settings["rollout.logprobs_mode"] = "raw_logprobs"
    if needs_vllm_plugin(config, tim):
        ours = {"fp32_lm_head": tim.fp32_lm_head, "temperature": folded_temperature(config, tim)}
        settings[f"rollout.engine_kwargs.vllm.additional_config.{vllm.CONFIG_KEY}"] = ours
        OmegaConf.update(config, f"ray_kwargs.ray_init.runtime_env.env_vars.{vllm.ENABLE}", "1", force_add=True)
    for key, value in settings.items():
        OmegaConf.update(config, f"{_ROOT}.{key}", value, force_add=True)


def check_built_in(rollout: Any) -> None:
    if rollout.name != BUILT_IN:
        return
    for key in ("tensor_model_parallel_size", "data_parallel_size"):
        if rollout[key] != 1:
            raise TimError(f"the built-in engine splits a model only by layers. Set {_ROOT}.rollout.{key}=1")
    stages = rollout.pipeline_model_parallel_size
    if rollout.n_gpus_per_node % stages:
        raise TimError(
            f"the built-in engine keeps its {stages} stages on one node, which has {rollout.n_gpus_per_node} devices. "
            f"Set {_ROOT}.rollout.pipeline_model_parallel_size to a divisor of that"
        )
    if rollout.quantization is not None and rollout.quantization not in QUANTIZATIONS:
        raise TimError(
            f"the built-in engine has no {_ROOT}.rollout.quantization={rollout.quantization}. "
            f"{suggest(str(rollout.quantization), QUANTIZATIONS)}"
        )


def _refuse(config: DictConfig, tim: TimConfig) -> None:
    def get(key: str) -> Any:
        return OmegaConf.select(config, f"{_ROOT}.{key}")

    def refuse(switches: tuple[str, ...], what: str, fix: str) -> None:
        for switch in switches:
            if getattr(tim, switch):
                raise TimError(f"tim.{switch} does not work with {what}. {fix}, or set ++tim.{switch}=false")

    engine, strategy = get("rollout.name"), get("actor.strategy")
    if engine not in ("vllm", "sglang", BUILT_IN):
        refuse(SWITCHES, f"the rollout engine {engine!r}", f"Set {_ROOT}.rollout.name to vllm or sglang")
    if strategy not in ("fsdp", "fsdp2", "megatron"):
        refuse(SWITCHES, f"the trainer {strategy!r}", "Train with fsdp, fsdp2 or megatron")
    if any(map(get, _SPECULATIVE)) or (get("model.mtp.enable") and get("model.mtp.enable_rollout")):
        refuse(SWITCHES, "speculative decoding", "Turn it off in the rollout")
    if get("rollout.disaggregation.enabled"):
        refuse(SWITCHES, "prefill-decode disaggregation", f"Set {_ROOT}.rollout.disaggregation.enabled=false")

    adapter = (get("model.lora_rank") or get("model.lora.rank") or get("model.lora_adapter_path")) and not get(
        "model.lora.merge"
    )
    if engine != BUILT_IN and adapter:
        refuse(SWITCHES, f"a LoRA adapter served by {engine}", f"Set {_ROOT}.model.lora.merge=true")
    if engine == "sglang" and get("rollout.engine_kwargs.sglang.enable_fp32_lm_head") is False:
        refuse(_HEAD, "engine_kwargs.sglang.enable_fp32_lm_head=false", "Remove that override")
    if engine == "vllm" and isinstance(get("rollout.engine_kwargs.vllm.additional_config"), str):
        refuse(SWITCHES[1:], "additional_config given as text", "Give its keys as overrides")
    if engine == "vllm" and get("rollout.engine_kwargs.vllm.logprobs_mode"):
        refuse(("sampling_replay",), "engine_kwargs.vllm.logprobs_mode", "Remove that override")
    if replays_sets(config, tim):
        if strategy == "megatron":
            refuse(("sampling_replay",), "the built-in engine under Megatron", "Use vllm or sglang")
        if get("actor.calculate_sum_pi_squared") or OmegaConf.select(config, "distillation.enabled"):
            refuse(("sampling_replay",), "calculate_sum_pi_squared or distillation", "Turn that off")
    for switches, key, harmless in _MEGATRON_CONFLICTS if strategy == "megatron" else ():
        if get(key) not in (None, *harmless):
            refuse(switches, f"Megatron's {key}={get(key)}", f"Set {_ROOT}.{key}={harmless[0]}")
