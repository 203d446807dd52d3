"""Derives veRL's settings from `tim.exact`, or refuses the combination."""

import functools

from omegaconf import OmegaConf

from tim_adapters.verl import compat
from tim_adapters.verl.fields import BUILT_IN
from tim_adapters.verl.settings import ROOT, Launch

# A setting that would give the two sides different arithmetic, and its harmless value.
_CONFLICTS = {
    "rollout.quantization": None,
    "model.use_liger": False,
    "model.lora.merge": False,
    "model.mtp.enable": False,
    "actor.qat.enable": False,
    "actor.fsdp_config.qat.enable": False,
    "actor.ulysses_sequence_parallel_size": 1,
    "actor.fsdp_config.ulysses_sequence_parallel_size": 1,
    "actor.fsdp_config.batch_invariant": False,  # it replaces torch's kernels too, for the whole process
    "ref.fsdp_config.batch_invariant": False,
    "actor.use_prefix_grouper": False,
    "actor.calculate_sum_pi_squared": False,
}


def derive(launch: Launch) -> None:
    get = launch.get
    refuse = functools.partial(launch.refuse, ("exact",))
    if get("actor.strategy") not in ("fsdp", "fsdp2"):
        refuse(f"the trainer {get('actor.strategy')!r}", "Train with fsdp or fsdp2")
    for key, harmless in _CONFLICTS.items():
        if get(key) not in (None, harmless):
            refuse(f"{key}={get(key)}", f"Set {ROOT}.{key}={'null' if harmless is None else harmless}")
    launch.refuse(("fp32_router", "score_centering"), "exact mode, which makes it unnecessary", "Choose one of them")
    if launch.distills:
        refuse("distillation", "Set distillation.enabled=false")
    if launch.truncates and not launch.tim.sampling_replay:
        refuse("top-p or top-k, unless the trainer keeps the same tokens", "Add ++tim.sampling_replay=true")

    if OmegaConf.is_missing(get("rollout"), "name"):
        launch.set("rollout.name", BUILT_IN)
    settings = {
        "rollout.dtype": str(compat.trainer_dtype(launch.config)).removeprefix("torch."),
        "model.use_fused_kernels": False,
        "model.override_config.attn_implementation": "sdpa",  # only to load the model, which needs no flash-attn
    }
    for key, value in settings.items():
        launch.set(key, value)
