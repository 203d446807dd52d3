"""What a launch says of how it samples."""

from tim_adapters.verl import compat
from tim_adapters.verl.settings import Launch
from tim_plugin.data.facts import Facts


def read_facts(launch: Launch) -> Facts:
    rollout, max_lag = launch.get("rollout"), 0 if compat.is_synchronous(launch.config) else None
    sampling = rollout.temperature, float(rollout.top_p), rollout.top_k
    return Facts(*sampling, max_lag, _quantization(launch), launch.tim.fp32_lm_head)


def _quantization(launch: Launch) -> str | None:
    engine = launch.get(f"rollout.engine_kwargs.{launch.get('rollout.name')}") or {}
    if scheme := launch.get("rollout.quantization") or engine.get("quantization"):
        return scheme
    if launch.get("rollout.qat.enable") or launch.get("actor.qat.enable"):
        return "qat"
    cache = engine.get("kv_cache_dtype") or ""
    return f"{cache} KV cache" if "fp8" in cache or "fp4" in cache else None
