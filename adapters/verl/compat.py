"""All that differs between versions of veRL: where it keeps what the plugin patches, and what it uses."""

import importlib.util
import os
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from tim_adapters.versions import Support, is_before

if TYPE_CHECKING:
    from collections.abc import Callable

    import torch
    from omegaconf import DictConfig
    from torch import Tensor

    from tim_plugin.hf.types import Model, ModelConfig

# The last is what veRL's main branch calls itself.
SUPPORT = Support("veRL", tested=("0.8.0", "0.9.0", "0.9.1", "0.10.0.dev"), advised="0.9.1")
PLUGIN = "tim_adapters.verl.plugin"
EXTERNAL_MODULES = "VERL_USE_EXTERNAL_MODULES"
# Of veRL's own programs, those that train with a trainer below.
ENTRY_POINTS = (
    "verl.trainer.main_ppo",
    "verl.experimental.one_step_off_policy.main_ppo",
    "verl.experimental.fully_async_policy.fully_async_main",
)

RUN_PPO = "verl.trainer.main_ppo:run_ppo"

V1_TRAINER = "verl.trainer.ppo.v1.trainer_base:PPOTrainer"
V0_TRAINER = "verl.trainer.ppo.ray_trainer:RayPPOTrainer"
SEPARATE_TRAINER = "verl.experimental.separation.ray_trainer:SeparateRayPPOTrainer"
ONE_STEP_OFF_TRAINER = "verl.experimental.one_step_off_policy.ray_trainer:OneStepOffRayTrainer"
FULLY_ASYNC_TRAINER = "verl.experimental.fully_async_policy.fully_async_trainer:FullyAsyncTrainer"
RESOURCE_POOLS = "verl.single_controller.ray.base:ResourcePoolManager"
UNPAD_BATCH = "verl.trainer.ppo.ray_trainer:left_right_2_no_padding"
PADDING_FUNCTIONS = "verl.utils.attention_utils:_get_attention_functions"
DEVICE = "verl.utils.device"
REPLAY_BUFFER = "verl.trainer.ppo.v1.replay_buffer:ReplayBuffer"
QUEUE_BRIDGE = "verl.utils.transferqueue_utils"
REJECTION = "verl.trainer.ppo.rollout_corr_helper:compute_rollout_correction_and_rejection_mask"
TRACKING = "verl.utils.tracking:Tracking"
SYNC_MANAGER = "verl.checkpoint_engine:CheckpointEngineManager"
TRANSPORT = "verl.checkpoint_engine:CheckpointEngine"
DELTA = "delta_sharded"
AGENT_WORKER = "verl.experimental.agent_loop.agent_loop:AgentLoopWorker"
AGENT_LOOP = "verl.experimental.agent_loop.agent_loop:AgentLoopBase"
AGENT_OUTPUT = "verl.experimental.agent_loop.agent_loop:AgentLoopOutput"
ENGINE_CLIENT = "verl.workers.rollout.llm_server:LLMServerClient"
ROLLOUT_REGISTRY = "verl.workers.rollout.base:_ROLLOUT_REGISTRY"
# veRL calls the code that trains a model an engine. Here that is a backend, and an engine is what samples.
BACKEND = "verl.workers.engine.base:BaseEngine"
FSDP_BACKEND = "verl.workers.engine.fsdp.transformer_impl:FSDPEngineWithLMHead"
FSDP_SNAPSHOT = "verl.utils.fsdp_utils:fsdp2_sharded_save_to_cpu"
MEGATRON_BACKEND = "verl.workers.engine.megatron.transformer_impl:MegatronEngineWithLMHead"
MEGATRON_REPLAY = "verl.utils.megatron.router_replay_patch:RouterReplay"


def version() -> str:
    import verl

    return verl.__version__


def _ships(path: str) -> bool:
    """This is answered without importing veRL."""
    spec = importlib.util.find_spec("verl")
    return spec is not None and any(Path(folder, path).exists() for folder in spec.submodule_search_locations or ())


def has_platforms() -> bool:
    return _ships("plugin/platform")


def syncs_in_bf16() -> bool:
    """Returns whether FSDP rounds every weight to bfloat16 on its way to the engine."""
    return is_before(version(), "0.9")


def sglang_fp8_rule() -> "Callable[[str], bool]":
    """Returns whether veRL's sync quantises a weight for SGLang.

    From 0.9 it reads more exceptions from the environment.
    """
    from verl.utils.sglang.sglang_fp8_utils import SGLangFP8QuantizerHelper

    return SGLangFP8QuantizerHelper({}).should_quantize_param


def needs_external_module() -> bool:
    """Returns whether veRL is from before 0.9, and so reads no entry points."""
    return _ships("trainer") and not has_platforms()


def with_plugin(modules: str | None) -> str:
    """Returns a value for `EXTERNAL_MODULES`."""
    return ",".join(dict.fromkeys([PLUGIN, *filter(None, (modules or "").split(","))]))


def has_megatron_seams() -> bool:
    """Before 0.9, the Megatron backend replays routes and takes logits in closures, which no patch can reach."""
    return not is_before(version(), "0.9.0.dev")


def keep_devices_variables() -> list[str]:
    """Returns the environment variables that keep Ray from choosing an actor's devices."""
    if not has_platforms():
        return ["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"]
    from verl.plugin.platform import get_platform

    return get_platform().ray_noset_envvars()


def on_cpu() -> bool:
    return os.environ.get("VERL_PLATFORM", "").strip().lower() == "cpu"


def on_npu(config: "DictConfig") -> bool:
    from verl.utils.device import get_device_name

    return "npu" in (config.trainer.get("device"), get_device_name())


def distills_top_k(config: "DictConfig") -> bool:
    """Returns whether the distillation loss reads the student's logits."""
    from verl.trainer.distillation.losses import get_distillation_loss_settings

    return get_distillation_loss_settings(config.distillation.distillation_loss.loss_mode).use_topk


def is_synchronous(config: "DictConfig") -> bool:
    if not config.actor_rollout_ref.get("hybrid_engine", True):  # one step off, or fully async
        return False
    return not config.trainer.get("use_v1") or config.trainer.v1.trainer_mode == "sync"


def rollout_servers(trainer: Any) -> list[Any]:
    managers = (getattr(trainer, name, None) for name in ("llm_server_manager", "standalone_server_manager"))
    return [server for manager in managers if manager for server in manager.server_handles]


def serving_manager(trainer: Any) -> tuple[Any, bool]:
    """Returns the `SYNC_MANAGER` of the engines that sample throughout, and whether those share the trainer's
    devices.
    """
    if manager := getattr(trainer, "standalone_checkpoint_manager", None):
        return manager, False
    return trainer.checkpoint_manager, trainer.config.actor_rollout_ref.get("hybrid_engine", True)


def trainer_dtype(config: "DictConfig") -> "torch.dtype":
    """Returns the type that the actor's forward pass computes in."""
    from omegaconf import OmegaConf
    from verl.utils.torch_dtypes import PrecisionType

    if config.actor_rollout_ref.actor.strategy == "megatron":
        key = "megatron.dtype"
    else:
        key = "fsdp_config.mixed_precision.param_dtype"
    return PrecisionType.to_dtype(OmegaConf.select(config.actor_rollout_ref.actor, key) or "bf16")


def text_positions(rows: list["Tensor"], config: object) -> "Tensor":
    """Returns nested position ids for text. A model with multimodal RoPE takes four copies of each row."""
    import torch
    from verl.utils.tensordict_utils import nested_tensor_from_tensor_list

    if "mrope_section" in str(getattr(getattr(config, "text_config", config), "rope_parameters", "")):
        return nested_tensor_from_tensor_list([row.repeat(4, 1) for row in rows], ragged_idx=2)
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


def rollout_seed(rollout: Any) -> int:
    """veRL 0.8 has no such setting."""
    return getattr(rollout, "seed", 0)


def sync_senders(manager: Any) -> list[Any]:
    """Returns the training workers of a `SYNC_MANAGER`."""
    return (manager.actor_wg if hasattr(manager, "actor_wg") else manager.trainer).workers


def checkpoint_counter(trainer: Any) -> str:
    """Returns the trainer's attribute that gives a checkpoint its number."""
    if hasattr(trainer, "current_param_version"):
        return "current_param_version"
    return "global_steps"


def packed_padding(output_args: dict[str, Any]) -> int | None:
    """Returns how many tokens the FSDP backend has added to a packed micro-batch.

    None if its rows are padded instead.
    """
    if "temperature_rmpad" in output_args:
        return output_args.get("pad_size", 0)
    return None


def as_fused_output(
    scores: dict[str, "Tensor"], lengths: "Tensor", output_args: dict[str, Any]
) -> tuple[SimpleNamespace, dict[str, Any]]:
    """Returns scores as packed fused kernels give them, and their `output_args`. veRL 0.8 cannot read padded ones."""
    import torch

    if packed_padding(output_args) is None:
        is_token = torch.arange(scores["log_probs"].shape[1], device=lengths.device) < lengths[:, None]
        scores = {name: values[is_token][None] for name, values in scores.items()}
        output_args = output_args | {"temperature_rmpad": None, "pad_size": 0}
    return SimpleNamespace(**scores), output_args


def actor_worker(process: Any) -> Any:
    """This runs in a training worker's process, which may hold a critic and a reference policy too."""
    return next(worker for worker in process.worker_dict.values() if getattr(worker, "actor", None) is not None)


def backends(process: Any, role: str) -> list[Any]:
    """Returns the backends of the role `actor` or `ref` in a training worker's process."""
    found = (getattr(getattr(worker, role, None), "engine", None) for worker in process.worker_dict.values())
    return [backend for backend in found if backend is not None]


def checkpoint_config(config: "DictConfig") -> "ModelConfig":
    """Returns the model's config as it was saved, without the launch's overrides."""
    from verl.utils.fs import copy_to_local

    from tim_plugin.hf.loading import load_pretrained

    model = config.actor_rollout_ref.model
    return load_pretrained(
        "AutoConfig", copy_to_local(model.get("hf_config_path") or model.path), model.trust_remote_code
    )


def bridge_settings(config: "DictConfig") -> dict[str, Any]:
    """Returns what Megatron-Bridge makes of the model's config, with veRL's own changes and without the launch's."""
    from verl.utils.fs import copy_to_local

    if config.actor_rollout_ref.actor.megatron.vanilla_mbridge:
        raise LookupError("mbridge builds its config only once the ranks are up")
    from verl.models.mcore.bridge import AutoBridge

    model = config.actor_rollout_ref.model
    bridge = AutoBridge.from_hf_pretrained(copy_to_local(model.path), trust_remote_code=model.trust_remote_code)
    return vars(bridge.to_megatron_provider(load_weights=False)) | {"moe_router_load_balancing_type": "none"}


def model_skeleton(config: "DictConfig") -> "Model":
    """Returns the model as veRL will build it, so that one which will not do is refused before any worker starts."""
    from verl.utils.config import omega_conf_to_dataclass
    from verl.utils.model import get_hf_auto_model_class

    from tim_plugin.hf.loading import native_config, skeleton

    model = omega_conf_to_dataclass(config.actor_rollout_ref.model)
    # Only FSDP runs a checkpoint's own code, and DeepSeek's cannot even be imported beside transformers 5.
    is_fsdp = config.actor_rollout_ref.actor.strategy.startswith("fsdp")
    if model.trust_remote_code and not is_fsdp and (native := native_config(model.hf_config)):
        return skeleton(get_hf_auto_model_class(native), native, trust_remote_code=False)
    return skeleton(get_hf_auto_model_class(model.hf_config), model.hf_config, model.trust_remote_code)
