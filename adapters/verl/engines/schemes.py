"""Reads from a launch how vLLM or SGLang will hold the weights, for `match_quantization` and the sync check."""

import torch

from tim_adapters import torchao
from tim_adapters.verl import compat
from tim_adapters.verl.settings import ROOT, Launch
from tim_plugin import TimError
from tim_plugin.hf.quantization import Format, Scheme, block_fp8, is_projection


def of_vllm(launch: Launch) -> Scheme | None:
    _refuse_own_options(launch, "vllm", "quantization", "quantization_config")
    if launch.get("rollout.quantization") == "torchao":
        return Scheme(_torchao(launch), _is_dense_projection, dtype_of(launch))
    if _is_fp8(launch):
        return Scheme(_synced_fp8(), dtype=dtype_of(launch), keeps_codes=True)
    return None


def of_sglang(launch: Launch) -> Scheme | None:
    _refuse_own_options(launch, "sglang", "quantization", "torchao_config", "json_model_override_args")
    if not _is_fp8(launch):
        return None
    return Scheme(_synced_fp8(), compat.sglang_fp8_rule(), dtype_of(launch), keeps_codes=True)


def dtype_of(launch: Launch) -> torch.dtype:
    name = launch.get("rollout.dtype")
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise _refusal(f"rollout.dtype={name}", f"Name the type, as in {ROOT}.rollout.dtype=bfloat16")
    return dtype


def _refusal(what: str, fix: str) -> TimError:
    return TimError(f"tim.match_quantization does not work with {what}. {fix}, or set ++tim.match_quantization=false")


def _refuse_own_options(launch: Launch, engine: str, *keys: str) -> None:
    for key in keys:
        if value := launch.get(f"rollout.engine_kwargs.{engine}.{key}"):
            what = f"engine_kwargs.{engine}.{key}={value}, which veRL's weight sync does not handle"
            raise _refusal(what, f"Quantise through {ROOT}.rollout.quantization")


def _is_fp8(launch: Launch) -> bool:
    if (name := launch.get("rollout.quantization")) not in (None, "fp8"):
        raise _refusal(f"rollout.quantization={name}, whose rounding the plugin does not know", "Use fp8")
    return name == "fp8"


def _synced_fp8() -> Format:
    """Quantises with the same function that veRL's sync calls."""
    from verl.utils.kernel.fp8_kernel import scaled_fp8_blockwise

    return block_fp8(scaled_fp8_blockwise)


def _torchao(launch: Launch) -> Format:
    try:
        found = torchao.read_format(str(launch.get("rollout.quantization_config_file")))
    except TimError as error:
        raise _refusal(str(error), f"Change {ROOT}.rollout.quantization_config_file") from None
    if not found.columns and launch.get("rollout.tensor_model_parallel_size") > 1:
        raise _refusal("a scale for each row under tensor parallelism, where each rank has its own", "Scale by groups")
    return found


def _is_dense_projection(name: str) -> bool:
    if ".experts." in name:
        raise _refusal("torchao on a model with experts, where vLLM may quantise the routers", "Use fp8")
    return is_projection(name)
