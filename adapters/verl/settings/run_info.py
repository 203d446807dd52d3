"""What a launch says of how it samples and scores."""

from tim_adapters.verl import compat
from tim_adapters.verl.settings import Launch
from tim_plugin.data.run_info import RunInfo
from tim_plugin.hf.quantization import Scheme


def read_run_info(launch: Launch, matched: Scheme | None = None) -> RunInfo:
    """`matched` is the scheme in which the trainer rounds its weights."""
    rollout = launch.get("rollout")
    engine = launch.get(f"rollout.engine_kwargs.{rollout.name}") or {}
    cache = engine.get("kv_cache_dtype") or ""
    quantized_cache = cache if "fp8" in cache or "fp4" in cache else None
    quantization = launch.get("rollout.quantization") or engine.get("quantization")
    if not quantization and (launch.get("rollout.qat.enable") or launch.get("actor.qat.enable")):
        quantization = "qat"
    return RunInfo(
        temperature=rollout.temperature,
        top_p=float(rollout.top_p),
        top_k=rollout.top_k,
        max_lag=0 if compat.is_synchronous(launch.config) else None,
        quantization=quantization or (quantized_cache and f"{quantized_cache} KV cache"),
        fp32_lm_head=launch.tim.fp32_lm_head,
        matched_quantization=matched.format.name if matched else None,
        kv_cache_dtype=quantized_cache,
        engine_dtype=launch.get("rollout.dtype"),
        trainer_dtype=str(compat.trainer_dtype(launch.config)).removeprefix("torch."),
        sampling_replay=bool(launch.tim.sampling_replay),
    )
