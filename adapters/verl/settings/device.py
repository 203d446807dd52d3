"""What the workers' kind of device rules out. The process that asks may have no device itself."""

import torch

from tim_adapters.verl import compat
from tim_adapters.verl.settings import Launch

_MIXED_PRODUCTS = ("fp32_lm_head", "fp32_router")


def refuse_unsupported(launch: Launch) -> None:
    if compat.on_cpu():  # which widens its factors
        return
    if compat.on_npu(launch.config):
        what = "an NPU, which has no 16-bit matmul with float32 output"
        launch.refuse(_MIXED_PRODUCTS, what, "Train on a GPU")
    if "dtype" not in torch.ops.aten.mm.overloads():
        what = f"torch {torch.__version__}, which has no mm(out_dtype=)"
        launch.refuse(_MIXED_PRODUCTS, what, "Use torch 2.8 or later")


def unproved(launch: Launch) -> dict[str, str]:
    """Tells `auto` what may work on this device, though nothing can show it before its engine has started."""
    if compat.on_cpu():
        return {}
    if compat.on_npu(launch.config):
        reason = "it relies on the engine's CUDA kernels, which an NPU replaces"
        return dict.fromkeys(("routing_replay", "match_quantization"), reason)
    if torch.version.hip:
        return {"fp32_lm_head": "some ROCm builds refuse mm(out_dtype=). Turn it on explicitly to try it"}
    return {}
