"""Derives the trainer's settings from the alignment switches and score centering, or refuses the combination."""

from typing import NamedTuple

from omegaconf import OmegaConf

from tim_adapters.verl import compat
from tim_adapters.verl.fields import CENTERED_LOSS
from tim_adapters.verl.settings import ROOT, SWITCHES, Launch, device, megatron

# Under `actor_rollout_ref`: the launch's own values of what a switch has replaced, for a worker to go back to.
REPLACED = "tim_replaced"
_ROUTES = ("routing_replay",)
_HEAD = ("fp32_lm_head",)
_SETS = ("sampling_replay",)
_CENTERING = ("score_centering",)
_LOSS_MODE = "actor.policy_loss.loss_mode"
# These run a Hugging Face model through veRL's FSDP backend.
_FSDP_FAMILY = ("fsdp", "fsdp2", "veomni")


class _Conflict(NamedTuple):
    switches: tuple[str, ...]
    key: str
    harmless: tuple[object, ...]
    reason: str


_RECORDS = "which replays the trainer's own routes in place of the engine's"
_MEGATRON_CONFLICTS = (
    _Conflict(_ROUTES, "actor.megatron.router_replay.mode", ("disabled", "R3"), _RECORDS),
    _Conflict(_ROUTES, "actor.megatron.pad_to_length", (False,), "under which veRL replays no routes"),
    _Conflict(_ROUTES + _HEAD, "actor.megatron.dynamic_context_parallel", (False,), "on which it is untested"),
)
_VEOMNI_REPLAY = "actor.veomni.router_replay.mode"


def derive(launch: Launch, replays_sets: bool) -> None:
    """With `replays_sets`, the engine returns the tokens that it kept, and the trainer is to normalise over them."""
    tim = launch.tim
    get = launch.get
    refuse = launch.refuse
    strategy = launch.get("actor.strategy")
    if strategy not in (*_FSDP_FAMILY, "megatron"):
        refuse(SWITCHES, f"the trainer {strategy!r}", "Train with fsdp, fsdp2, veomni or megatron")
    device.refuse_unsupported(launch)
    # These take the log-probs from the logits by themselves.
    scorers = (*(_SETS if replays_sets else ()), *(_CENTERING if tim.score_centering else ()))
    if get("actor.calculate_sum_pi_squared") or launch.distills:
        refuse(scorers, "calculate_sum_pi_squared or distillation", "Turn that off")
    if tim.score_centering:
        _derive_centering(launch, replays_sets)

    if tim.routing_replay:
        launch.set("rollout.enable_rollout_routing_replay", True)
    if strategy == "veomni" and tim.routing_replay:
        _refuse(launch, _Conflict(_ROUTES, _VEOMNI_REPLAY, ("disabled", "R3"), _RECORDS))
        launch.set(_VEOMNI_REPLAY, "disabled")  # ours takes its place, and knows of tokens that have no route
    if strategy == "megatron":
        _derive_megatron(launch, scorers)
    takes_head = scorers or (tim.fp32_lm_head and strategy != "megatron")
    if takes_head and get("model.use_fused_kernels"):  # they read the head's weight themselves
        launch.set(f"{REPLACED}.use_fused_kernels", True)
        launch.set("model.use_fused_kernels", False)


def _derive_centering(launch: Launch, replays_sets: bool) -> None:
    if launch.truncates and not replays_sets:
        what = "top-p or top-k, unless both sides report the distribution that the tokens were drawn from"
        launch.refuse(_CENTERING, what, "Add ++tim.sampling_replay=kept_set")
    if launch.get(_LOSS_MODE) not in (None, "vanilla", CENTERED_LOSS):
        launch.refuse(_CENTERING, f"the loss {launch.get(_LOSS_MODE)!r}, since it is a loss itself", "Remove that one")
    if OmegaConf.select(launch.config, "algorithm.rollout_correction.rollout_is"):
        what = "veRL's rollout_is, whose weights it would not centre"
        launch.refuse(_CENTERING, what, "Use +tim@tim=score-centering-tis in its place")
    launch.set(_LOSS_MODE, CENTERED_LOSS)


def _derive_megatron(launch: Launch, scorers: tuple[str, ...]) -> None:
    if not compat.has_megatron_seams():
        what = f"the Megatron trainer of veRL {compat.version()}, which has no place to attach it"
        launch.refuse((*_ROUTES, *_HEAD, *scorers), what, "Use veRL 0.9 or FSDP")
    _refuse(launch, _Conflict(scorers, "actor.megatron.dynamic_context_parallel", (False,), "on which it is untested"))
    for conflict in _MEGATRON_CONFLICTS:
        _refuse(launch, conflict)
    for switch in SWITCHES:
        if getattr(launch.tim, switch):
            megatron.require_supported(switch, megatron.from_launch(launch))
    if launch.tim.routing_replay and launch.get("actor.megatron.router_replay.mode") != "R3":
        launch.set(f"{REPLACED}.router_replay", "disabled")
        launch.set("actor.megatron.router_replay.mode", "R3")


def _refuse(launch: Launch, conflict: _Conflict) -> None:
    switches, key, harmless, reason = conflict
    if launch.get(key) not in (None, *harmless):
        launch.refuse(switches, f"{key}={launch.get(key)}, {reason}", f"Set {ROOT}.{key}={harmless[0]}")
