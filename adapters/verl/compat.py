"""All that differs between versions of veRL: where it keeps what the plugin patches, and what it uses."""

import os
from typing import TYPE_CHECKING, Any

from tim_adapters.versions import require_release

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from tim_plugin.hf.types import Model

SUPPORTED_VERL = "0.9.1"

V1_TRAINER = "verl.trainer.ppo.v1.trainer_base:PPOTrainer"
V0_TRAINER = "verl.trainer.ppo.ray_trainer:RayPPOTrainer"
REPLAY_BUFFER = "verl.trainer.ppo.v1.replay_buffer:ReplayBuffer"
REJECTION = "verl.trainer.ppo.rollout_corr_helper:compute_rollout_correction_and_rejection_mask"
SYNC_MANAGER = "verl.checkpoint_engine:CheckpointEngineManager"
AGENT_WORKER = "verl.experimental.agent_loop.agent_loop:AgentLoopWorker"
AGENT_OUTPUT = "verl.experimental.agent_loop.agent_loop:AgentLoopOutput"
ENGINE_CLIENT = "verl.workers.rollout.llm_server:LLMServerClient"
ROLLOUT_REGISTRY = "verl.workers.rollout.base:_ROLLOUT_REGISTRY"
# veRL calls the code that trains a model an engine. Here that is a backend, and an engine is what samples.
BACKEND = "verl.workers.engine.base:BaseEngine"
FSDP_BACKEND = "verl.workers.engine.fsdp.transformer_impl:FSDPEngineWithLMHead"
FSDP_SNAPSHOT = "verl.utils.fsdp_utils:fsdp2_sharded_save_to_cpu"
MEGATRON_BACKEND = "verl.workers.engine.megatron.transformer_impl:MegatronEngineWithLMHead"
MEGATRON_REPLAY = "verl.utils.megatron.router_replay_patch:RouterReplay"


def require_supported_verl() -> None:
    import verl

    require_release("veRL", verl.__version__, SUPPORTED_VERL)


def on_cpu() -> bool:
    return os.environ.get("VERL_PLATFORM", "").strip().lower() == "cpu"


def is_synchronous(config: "DictConfig") -> bool:
    return not config.trainer.get("use_v1") or config.trainer.v1.trainer_mode == "sync"


def rollout_servers(trainer: Any) -> list[Any]:
    managers = (getattr(trainer, name, None) for name in ("llm_server_manager", "standalone_server_manager"))
    return [server for manager in managers if manager for server in manager.server_handles]


def actor_worker(process: Any) -> Any:
    """In a training worker's process, which may hold a critic and a reference policy too."""
    return next(worker for worker in process.worker_dict.values() if getattr(worker, "actor", None) is not None)


def backends(process: Any, role: str) -> list[Any]:
    """Those of the role `actor` or `ref` in a training worker's process."""
    found = (getattr(getattr(worker, role, None), "engine", None) for worker in process.worker_dict.values())
    return [backend for backend in found if backend is not None]


def model_skeleton(config: "DictConfig") -> "Model":
    """The model as veRL will build it, so that one which will not do is refused before any worker starts."""
    from verl.utils.config import omega_conf_to_dataclass
    from verl.utils.model import get_hf_auto_model_class

    from tim_plugin.hf.loading import native_config, skeleton

    model = omega_conf_to_dataclass(config.actor_rollout_ref.model)
    # Only FSDP runs a checkpoint's own code, and DeepSeek's cannot even be imported beside transformers 5.
    is_fsdp = config.actor_rollout_ref.actor.strategy.startswith("fsdp")
    if model.trust_remote_code and not is_fsdp and (native := native_config(model.hf_config)):
        return skeleton(get_hf_auto_model_class(native), native, trust_remote_code=False)
    return skeleton(get_hf_auto_model_class(model.hf_config), model.hf_config, model.trust_remote_code)
