"""Derives the trainer's settings from the three alignment switches, or refuses the combination."""

from tim_adapters.verl.settings import ROOT, SWITCHES, Launch

_ROUTES, _HEAD, _SETS = ("routing_replay",), ("fp32_lm_head",), ("sampling_replay",)
_TRANSFORMER = "actor.megatron.override_transformer_config"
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


def derive(launch: Launch, replays_sets: bool) -> None:
    """`replays_sets`: the engine returns the tokens that it kept, and the trainer is to normalise over them."""
    tim, get, refuse, strategy = launch.tim, launch.get, launch.refuse, launch.get("actor.strategy")
    if strategy not in ("fsdp", "fsdp2", "megatron"):
        refuse(SWITCHES, f"the trainer {strategy!r}", "Train with fsdp, fsdp2 or megatron")
    if replays_sets and (get("actor.calculate_sum_pi_squared") or launch.distills):
        refuse(_SETS, "calculate_sum_pi_squared or distillation", "Turn that off")

    if tim.routing_replay:
        launch.set("rollout.enable_rollout_routing_replay", True)
    if strategy == "megatron":
        _derive_megatron(launch, replays_sets)
    elif tim.fp32_lm_head or replays_sets:
        launch.set("model.use_fused_kernels", False)  # they read the head's weight themselves; ours take their place


def _derive_megatron(launch: Launch, replays_sets: bool) -> None:
    if replays_sets:
        launch.refuse(_SETS, "the built-in engine under Megatron", "Use vllm or sglang")
    for switches, key, harmless in _MEGATRON_CONFLICTS:
        if launch.get(key) not in (None, *harmless):
            launch.refuse(switches, f"Megatron's {key}={launch.get(key)}", f"Set {ROOT}.{key}={harmless[0]}")
    if launch.tim.routing_replay:
        launch.set("actor.megatron.router_replay.mode", "R3")
