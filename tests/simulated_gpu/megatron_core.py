"""What Megatron-Core asks of CUDA's generators and of NCCL."""

import torch
from megatron.core.distributed.fsdp.src.megatron_fsdp import param_and_grad_buffer
from megatron.core.tensor_parallel import random
from megatron.core.transformer.moe import moe_utils


def install():
    random._get_cuda_rng_state = torch.cuda.get_rng_state
    random._set_cuda_rng_state = torch.cuda.set_rng_state
    moe_utils.te_general_gemm = None  # the router reads this name, which only Transformer Engine defines
    param_and_grad_buffer.gradient_reduce_preprocessing = _scale_before_summing


def _scale_before_summing(gradients, factor, _config):
    """gloo has no sum that multiplies first."""
    gradients.mul_(factor or 1)
    return torch.distributed.ReduceOp.SUM
