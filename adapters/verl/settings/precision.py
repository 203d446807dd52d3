"""Derives veRL's settings from `fp16`, `fp32_router` and `match_quantization`, or refuses the combination."""

import re

import torch

from tim_adapters.verl import compat
from tim_adapters.verl.fields import BUILT_IN
from tim_adapters.verl.settings import ROOT, Launch
from tim_plugin import TimError
from tim_plugin.align.quantized import match_quantization
from tim_plugin.hf.quantization import Scheme, built_in_scheme
from tim_plugin.hf.types import Model

_FP16 = ("fp16",)
_MATCH = ("match_quantization",)
_TRANSFORMER = "actor.megatron.override_transformer_config"
_PARAM_DTYPE = "fsdp_config.mixed_precision.param_dtype"
_ON_MEGATRON = re.compile(r"\.(([qkvo]|gate|up|down)_proj|experts)$")
# Under any of these, a layer's weight is not the one that the engine quantises, or the layer's forward does not run.
_UNMATCHED = ("rollout.qat.enable", "actor.qat.enable", "actor.fsdp_config.qat.enable", "model.lora.merge")
_UNMATCHED_ON_FSDP = ("model.target_parameters",)
_UNMATCHED_ON_MEGATRON = (
    *("actor.megatron.qat.enable", "actor.megatron.use_megatron_fsdp", "model.lora.rank", "model.mtp.enable"),
    *(f"{_TRANSFORMER}.{key}" for key in ("fp8", "fp4", "use_transformer_engine_op_fuser", "delay_wgrad_compute")),
)


def derive_fp16(launch: Launch) -> None:
    _require_trainer(launch, _FP16)
    if launch.get("rollout.dtype") not in ("bfloat16", "float16"):
        launch.refuse(_FP16, f"rollout.dtype={launch.get('rollout.dtype')}", "Remove that override")
    if launch.get("rollout.checkpoint_engine.backend") in ("delta_sharded", "kimi_ckpt_engine", "mooncake"):
        launch.refuse(_FP16, "this checkpoint engine, which sends weights as bfloat16", "Choose another")
    launch.set("rollout.dtype", "float16")
    if launch.get("actor.strategy") == "megatron":
        for role in ("actor", "ref"):
            launch.set(f"{role}.megatron.dtype", "float16")
        return
    if compat.syncs_in_bf16():
        launch.refuse(_FP16, f"veRL {compat.version()}, whose FSDP sends weights as bfloat16", "Use veRL 0.9")
    if launch.get("model.lora.merge"):
        launch.refuse(_FP16, "a merged LoRA, which veRL sends as bfloat16", f"Set {ROOT}.model.lora.merge=false")
    if launch.get(f"actor.{_PARAM_DTYPE}") and compat.trainer_dtype(launch.config) != torch.float16:
        launch.refuse(_FP16, f"actor.{_PARAM_DTYPE}={launch.get(f'actor.{_PARAM_DTYPE}')}", "Remove that override")
    for role in ("actor", "ref"):
        launch.set(f"{role}.{_PARAM_DTYPE}", "fp16")


def derive_router(launch: Launch) -> None:
    _require_trainer(launch, ("fp32_router",))
    if launch.get("actor.strategy") == "megatron" and launch.get(f"{_TRANSFORMER}.moe_router_dtype") != "fp64":
        launch.set(f"{_TRANSFORMER}.moe_router_dtype", "fp32")


def derive_match(launch: Launch, scheme: Scheme | None) -> None:
    _require_trainer(launch, _MATCH)
    is_megatron = launch.get("actor.strategy") == "megatron"
    for key in (*_UNMATCHED, *(_UNMATCHED_ON_MEGATRON if is_megatron else _UNMATCHED_ON_FSDP)):
        if launch.get(key):
            launch.refuse(_MATCH, f"{key}={launch.get(key)}", "Turn that off")
    if scheme is None:
        launch.refuse(_MATCH, "a rollout whose settings quantise no weights", f"Set {ROOT}.rollout.quantization")
    elif (dtype := compat.trainer_dtype(launch.config)) not in (torch.float32, scheme.dtype):
        what = f"a trainer in {dtype}, whose quantised weights would differ from those of an engine in {scheme.dtype}"
        launch.refuse(_MATCH, what, "Give both the same type")
    if is_megatron:  # it would write the gradient straight to a buffer of the parameter, which a rounded copy lacks
        launch.set(f"{_TRANSFORMER}.gradient_accumulation_fusion", False)


def check_layers(launch: Launch, skeleton: Model) -> None:
    """Checks, for `auto`, what the training workers would find of a model's layers once they have built it."""
    name = launch.get("rollout.quantization")
    like = name if launch.get("rollout.name") == BUILT_IN and name else "fp8_block"
    paths = match_quantization(skeleton, built_in_scheme(like, torch.bfloat16))
    if name == "torchao" and any(".experts" in path for path in paths):
        raise TimError("it cannot match torchao on a model with experts")
    if launch.get("actor.strategy") == "megatron":
        for path in (path for path in paths if not _ON_MEGATRON.search(path)):
            raise TimError(f"on Megatron it cannot match {path}")
        if not any(path.endswith(("gate_proj", "experts")) for path in paths):
            raise TimError("on Megatron it cannot match an MLP with no gate")


def _require_trainer(launch: Launch, switch: tuple[str]) -> None:
    if (strategy := launch.get("actor.strategy")) not in ("fsdp", "fsdp2", "megatron"):
        launch.refuse(switch, f"the trainer {strategy!r}", "Train with fsdp, fsdp2 or megatron")
