"""veRL settings that cannot stand beside a `tim` config, each with its fix."""

import math
from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from tim_adapters.verl.fields import CENTERED_LOSS
from tim_adapters.verl.settings import ROOT, Launch
from tim_plugin import TimConfig, TimError
from tim_plugin.corrections.registry import LOSSES, Options
from tim_plugin.errors import suggest

_VERL = "algorithm.rollout_correction"
# Every recipe that is named for its TIS also sets `level`, and so shows in a list that has `dense` or `moe` too.
_TIS_OF_DENSE = {"action": "clip", "upper": 2.0}
_LOSS_MODE = "actor_rollout_ref.actor.policy_loss.loss_mode"
VERL_HEAD = "model.lm_head_dtype"


def verl_correction(config: DictConfig) -> Mapping[str, Any]:
    return OmegaConf.select(config, _VERL) or {}


def launch_correction(config: DictConfig) -> str | None:
    """Returns the key with which the launch turns on one of veRL's own corrections."""
    for key in ("score_centering", "rollout_is", "rollout_rs", "bypass_mode"):
        if verl_correction(config).get(key):
            return f"rollout_correction.{key}"
    return None


def loss_mode(config: DictConfig) -> str:
    return OmegaConf.select(config, _LOSS_MODE) or "vanilla"


def skipped_under_bypass(config: DictConfig) -> list[str]:
    if loss_mode(config) == "bypass_mode":
        return []
    return [key for key in ("rollout_is", "rollout_rs") if verl_correction(config).get(key)]


def refuse(config: DictConfig, tim: TimConfig) -> None:
    theirs = verl_correction(config)
    mode = loss_mode(config)
    _refuse_beside_newer_keys(Launch(config, tim))
    for key, name, translate in (("rollout_is", "tis", _as_tis), ("rollout_rs", "sequence_rejection", _as_rejection)):
        if not theirs.get(key):
            continue
        if name in tim.corrections:
            equivalent = translate(theirs)
            if equivalent:
                keep = f"For the same rule, add {equivalent}"
            else:
                keep = "It has no exact tim equivalent."
            raise TimError(
                f"{_VERL}.{key}={theirs[key]} and tim.corrections.{name} would correct twice. "
                f"Set {_VERL}.{key}=null. {keep}"
            )
        # Where the launch itself asks for bypass, the plugin takes nothing away from it.
        if tim.bypass and not theirs.get("bypass_mode") and key in skipped_under_bypass(config):
            raise TimError(
                f"veRL skips {_VERL}.{key} under bypass. Set it to null, or turn bypass off. To reject on θ / rollout "
                "under bypass, use ++tim.corrections.sequence_rejection='{ratio:ppo,threshold:VALUE}'"
            )

    reweights = bool(tim.corrections) or tim.denominator == "kept"
    if reweights and mode == "bypass_mode":
        raise TimError(
            f"veRL's bypass_mode loss ignores the weights it is given, so tim's corrections would do nothing. "
            f"Set {_LOSS_MODE}=vanilla ++tim.bypass=true"
        )
    if OmegaConf.select(config, "distillation.enabled"):
        _refuse_under_distillation(config.distillation.distillation_loss, tim, mode)
    if mode == CENTERED_LOSS and not tim.score_centering:
        raise TimError(f"{_LOSS_MODE}={mode} is set by tim.score_centering, which is off. Add +tim@tim=score-centering")
    for name in tim.losses:
        if name != mode:
            raise TimError(f"tim.losses.{name} is set, but the loss is {mode!r}. Select it: {_LOSS_MODE}={name}")
    if mode in LOSSES:
        loss_options(tim, mode)
    if config.actor_rollout_ref.rollout.temperature <= 0:
        raise TimError(
            "greedy rollouts have no probabilities to compare. Set actor_rollout_ref.rollout.temperature > 0"
        )


def _refuse_beside_newer_keys(launch: Launch) -> None:
    """Refuses to repeat what later commits of veRL do by themselves.

    Its version does not say whether it has them, so the keys do.
    """
    if verl_correction(launch.config).get("score_centering"):
        theirs = f"veRL's own {_VERL}.score_centering"
        launch.refuse(("score_centering",), f"{theirs}, which would centre twice", "Turn that off")
        launch.refuse(("fp32_lm_head", "exact"), f"{theirs}, which reads the model's own logits", "Turn that off")
    if launch.get("rollout.topk_log_probs"):
        theirs = "rollout.topk_log_probs, with which veRL asks the engine for log-probs of its own"
        launch.refuse(("sampling_replay", "score_centering", "exact"), theirs, "Set that to 0")
    if launch.get("actor.fsdp_config.batch_invariant"):
        theirs = "actor.fsdp_config.batch_invariant, which takes the log-probs with vLLM's own kernels"
        launch.refuse(("fp32_lm_head",), theirs, "Turn that off")
    if launch.get(VERL_HEAD) == "float32":
        theirs = f"{VERL_HEAD}=float32, with which veRL has a float32 head of its own"
        launch.refuse(("fp32_lm_head", "exact"), theirs, "Remove that override")


def has_own_head(config: DictConfig, block: Mapping[str, Any]) -> bool:
    """Returns whether this veRL has a float32 head of its own that serves the launch. It is for FSDP and vLLM."""
    settings = config[ROOT]
    if VERL_HEAD.removeprefix("model.") not in settings.model:
        return False
    if settings.model.lm_head_dtype == "float32":
        return True
    # These take the log-probs from the hidden states, through the plugin's head.
    needs_ours = block.get("exact") or block.get("score_centering") or block.get("sampling_replay") == "kept_set"
    is_covered = settings.actor.strategy in ("fsdp", "fsdp2") and OmegaConf.select(settings, "rollout.name") == "vllm"
    return is_covered and not needs_ours and not settings.model.use_fused_kernels


def _refuse_under_distillation(loss: DictConfig, tim: TimConfig, mode: str) -> None:
    from verl.trainer.distillation.losses import get_distillation_loss_settings

    if loss.use_task_rewards:
        return
    fix = "Leave it out, or set distillation.distillation_loss.use_task_rewards=true"
    if mode in LOSSES:
        raise TimError(f"distillation without task rewards discards the policy loss {mode!r}. {fix}")
    if "opsm" in tim.corrections:
        raise TimError(f"opsm would drop sequences by the task's advantages, which this distillation ignores. {fix}")
    if get_distillation_loss_settings(loss.loss_mode).use_topk and not loss.use_policy_gradient:
        needs = [method.name for method, _ in tim.active_corrections(needs_policy=True)]
        for name in (*needs, *(key for key in ("bypass", "exact") if getattr(tim, key))):
            raise TimError(f"{name} needs the policy's log-probs, which top-k distillation alone skips. {fix}")


def replacement_for_tis(config: DictConfig, block: Mapping[str, Any]) -> str | None:
    """Returns the launch's own setting that takes the place of the TIS that `moe` and `dense` bring along.

    A TIS that is written otherwise, or has no alignment beside it, was asked for, and gives way to nothing.
    """
    corrections = block.get("corrections")
    aligns = block.get("fp32_lm_head") or block.get("routing_replay")
    if not aligns or not isinstance(corrections, dict) or corrections.get("tis") != _TIS_OF_DENSE:
        return None
    theirs = verl_correction(config)
    return next((f"{_VERL}.{key}={theirs[key]}" for key in ("rollout_is", "bypass_mode") if theirs.get(key)), None)


def loss_options(tim: TimConfig, name: str) -> Options:
    return LOSSES[name].validate(tim.losses.get(name, {}), f"tim.losses.{name}")


def require_known_loss(config: DictConfig) -> None:
    from verl.trainer.ppo.core_algos import POLICY_LOSS_REGISTRY

    mode = loss_mode(config)
    if mode == CENTERED_LOSS:
        return
    if mode in LOSSES and mode in POLICY_LOSS_REGISTRY:
        raise TimError(f"the loss {mode!r} is registered with both veRL and tim-plugin. Rename yours.")
    # An external_lib is imported only in the workers, where it may register more.
    if mode not in LOSSES and mode not in POLICY_LOSS_REGISTRY and not config.actor_rollout_ref.model.external_lib:
        raise TimError(
            f"{_LOSS_MODE}={mode} is not registered. {suggest(mode, [*LOSSES, *POLICY_LOSS_REGISTRY])} "
            "Name your own module in tim.plugins."
        )


def _override(name: str, **options: object) -> str:
    return " ".join(f"++tim.corrections.{name}.{option}={value}" for option, value in options.items())


def _as_tis(theirs: Mapping[str, Any]) -> str | None:
    if theirs.get("rollout_is_batch_normalize"):
        return None
    *lower, upper = str(theirs.get("rollout_is_threshold", 2.0)).split("_", 1)
    if lower:
        bounds = {"action": "mask", "lower": lower[0]}
    else:
        bounds = {"action": "clip", "lower": "null"}
    return _override("tis", level=theirs["rollout_is"], **bounds, upper=upper)


def _as_rejection(theirs: Mapping[str, Any]) -> str | None:
    parts = str(theirs["rollout_rs"]).strip().split("_")
    try:
        bounds = [float(bound) for bound in str(theirs.get("rollout_rs_threshold")).split("_")]
    except ValueError:
        return None
    if len(parts) != 3 or parts[0] != "seq" or min(bounds) <= 0:
        return None
    threshold = bounds[-1]
    if parts[2] == "k1":  # veRL bounds the ratio, and we its logarithm, on both sides alike
        if len(bounds) == 2 and not math.isclose(bounds[0] * bounds[1], 1):
            return None
        threshold = float(f"{math.log(threshold):.6g}")
    return _override("sequence_rejection", ratio="corr", estimator=parts[2], reduce=parts[1], threshold=threshold)
