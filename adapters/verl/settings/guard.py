"""What the guard needs from a run's config, and what it adds to it."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from tim_adapters import sglang
from tim_adapters.verl.settings.alignment import BUILT_IN
from tim_plugin import TimConfig, TimError

_ROLLOUT = "actor_rollout_ref.rollout"
_EXTENSION_KEY = f"{_ROLLOUT}.engine_kwargs.vllm.worker_extension_cls"
_EXTENSION = "tim_adapters.verl.engines.vllm_worker.WorkerExtension"


def derive(config: DictConfig, tim: TimConfig) -> None:
    if tim.guard == "none":
        return
    engine, obstacle = config.actor_rollout_ref.rollout.name, sync_obstacle(config)
    if obstacle and tim.guard == "stop":
        raise TimError(f"tim.guard=stop has to check each weight sync, but {obstacle}. Set ++tim.guard=warn")
    if not obstacle and engine == "vllm":
        OmegaConf.update(config, _EXTENSION_KEY, _EXTENSION, force_add=True)
    if not obstacle and engine == "sglang":
        OmegaConf.update(config, f"ray_kwargs.ray_init.runtime_env.env_vars.{sglang.ENABLE}", "1", force_add=True)


def sync_obstacle(config: DictConfig) -> str | None:
    """Why this run's weight syncs cannot be checked."""
    rollout = config.actor_rollout_ref.rollout
    if rollout.name not in ("vllm", "sglang", BUILT_IN):
        return f"it cannot read the weights of the engine {rollout.name!r}"
    if rollout.checkpoint_engine.backend == "delta_sharded":
        return "checkpoint_engine.backend=delta_sharded sends no whole tensors to compare with"
    if rollout.name == "vllm" and OmegaConf.select(config, _EXTENSION_KEY) not in (None, _EXTENSION):
        return "engine_kwargs.vllm.worker_extension_cls takes the place of its own extension"
    return None


def facts(config: DictConfig) -> dict[str, Any]:
    """What is configured, and so no fault: how far the engine may lag, and any quantisation."""
    rollout = config.actor_rollout_ref.rollout
    engine = OmegaConf.select(config, f"{_ROLLOUT}.engine_kwargs.{rollout.name}") or {}
    cache = engine.get("kv_cache_dtype") or ""
    is_qat = any(OmegaConf.select(config, f"{key}.qat.enable") for key in (_ROLLOUT, "actor_rollout_ref.actor"))
    quantization = rollout.get("quantization") or engine.get("quantization") or ("qat" if is_qat else None)
    is_sync = not config.trainer.get("use_v1") or config.trainer.v1.trainer_mode == "sync"
    return {
        "max_lag": 0 if is_sync else None,
        "quantization": quantization or (f"{cache} KV cache" if "fp8" in cache or "fp4" in cache else None),
    }


def anomaly_dir(config: DictConfig, tim: TimConfig) -> str:
    return str(Path(tim.capture.dir or config.trainer.default_local_dir, "anomalies"))
