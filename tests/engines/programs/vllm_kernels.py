"""Prints the MoE kernel that vLLM chooses on a Blackwell card, without routes and with them."""

from unittest.mock import patch

import torch
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEParallelConfig, RoutingMethodType
from vllm.model_executor.layers.fused_moe.experts import trtllm_bf16_moe
from vllm.model_executor.layers.fused_moe.oracle.unquantized import select_unquantized_moe_backend
from vllm.platforms import PlatformEnum, current_platform

for routes in (False, True):
    config = EngineArgs(model="model", enable_return_routed_experts=routes).create_engine_config()
    layer = FusedMoEConfig(
        num_experts=128,
        num_local_experts=128,
        num_logical_experts=128,
        experts_per_token=8,
        hidden_dim=2048,
        intermediate_size=768,
        activation=MoEActivation.SILU,
        device="cpu",
        routing_method=RoutingMethodType.Renormalize,
        moe_parallel_config=FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=torch.bfloat16,
    )
    blackwell = {"_enum": PlatformEnum.CUDA, "is_device_capability_family": staticmethod(lambda family: family == 100)}
    with (
        set_current_vllm_config(config),
        patch.multiple(type(current_platform), **blackwell),
        patch.object(trtllm_bf16_moe, "has_flashinfer_trtllm_fused_moe", return_value=True),
    ):
        _, kernel = select_unquantized_moe_backend(layer)
    print(f"routes={routes} skips_router={kernel.is_monolithic()} {kernel.__name__}")
