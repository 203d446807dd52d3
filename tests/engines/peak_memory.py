"""Peak bytes on two simulated GPUs, `auto` beside stock veRL, on scale models of what veRL's example scripts train.

Widths, vocabulary and tokens are divided by SCALE, so weights, activations and logits all shrink by its square. Two
ranks have a quarter of the layers that the scripts' eight have.
"""

import json
import sys
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, Qwen3Config, Qwen3MoeConfig

from tests.engines import tiny_moe
from tests.engines.trainer_stacks import (
    FSDP1_LINE,
    FSDP2_LINE,
    MEGATRON,
    MEGATRON_LINE,
    RECOMPUTE_LINE,
    SIMULATED_GPU,
)
from tests.launcher import environment, launch

SCALE = 32
STAGES = ("recompute", "update", "sync")
_SHARED = {"vocab_size": 151_552 // SCALE, "head_dim": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
_DENSE = {**_SHARED, "hidden_size": 4096 // SCALE, "intermediate_size": 12288 // SCALE, "num_hidden_layers": 8}
MODELS = {
    # Qwen3-8B
    "dense": Qwen3Config(**_DENSE),
    # On FSDP2, veRL's fused kernel runs only with a tied head.
    "tied": Qwen3Config(**_DENSE, tie_word_embeddings=True),
    # Qwen3-30B-A3B, with its experts' weights in fewer and wider experts, each a whole block of FP8
    "moe": Qwen3MoeConfig(
        **_SHARED,
        hidden_size=4096 // SCALE,
        moe_intermediate_size=128,
        num_experts=12,
        num_experts_per_tok=2,
        num_hidden_layers=6,
        norm_topk_prob=True,
    ),
}


class Case(NamedTuple):
    model: str
    line: str
    micro_batches: int = 2

    @property
    def tokens(self):
        """In a micro-batch of the model's script."""
        return 32768 if self.model == "moe" else 24576


_FUSED = "@model.use_fused_kernels=true"
_NO_CHECKPOINTING = "@model.enable_gradient_checkpointing=false"
_FP8 = "@rollout.name=tim @rollout.quantization=fp8_block"
_OFFLOAD = "@actor.fsdp_config.param_offload=true @actor.fsdp_config.optimizer_offload=true"
_TP = f"{MEGATRON_LINE} @actor.megatron.tensor_model_parallel_size=2"
_PP = f"{MEGATRON_LINE} @actor.megatron.pipeline_model_parallel_size=2"
_EP = (
    f"{_TP} @actor.megatron.expert_model_parallel_size=2 @actor.megatron.expert_tensor_parallel_size=1 "
    "@actor.megatron.param_offload=true @actor.megatron.optimizer_offload=true"
)
CASES = {
    "FSDP1, dense": Case("dense", FSDP1_LINE),
    "FSDP1, dense, fused": Case("dense", f"{FSDP1_LINE} {_FUSED}"),
    "FSDP1, dense, fused, FP8": Case("dense", f"{FSDP1_LINE} {_FUSED} {_FP8}"),
    "FSDP1, MoE, offload, fused": Case("moe", f"{FSDP1_LINE} {_OFFLOAD} {_FUSED}"),
    "FSDP1, MoE, offload, fused, FP8": Case("moe", f"{FSDP1_LINE} {_OFFLOAD} {_FUSED} {_FP8}"),
    "FSDP2, dense": Case("dense", FSDP2_LINE),
    "FSDP2, tied, fused": Case("tied", f"{FSDP2_LINE} {_FUSED}"),
    "FSDP2, tied, fused, FP8, no checkpointing": Case("tied", f"{FSDP2_LINE} {_FUSED} {_FP8} {_NO_CHECKPOINTING}"),
    "FSDP2, MoE, offload": Case("moe", f"{FSDP2_LINE} {_OFFLOAD}"),
    "FSDP2, MoE, offload, FP8": Case("moe", f"{FSDP2_LINE} {_OFFLOAD} {_FP8}"),
    "Megatron, dense, TP": Case("dense", _TP),
    "Megatron, dense, TP, padded": Case("dense", f"{_TP} @model.use_remove_padding=false"),
    "Megatron, dense, TP, fused": Case("dense", f"{_TP} {_FUSED}"),
    "Megatron, dense, TP, kept sets": Case("dense", f"{_TP} @rollout.name=tim @rollout.top_p=0.9"),
    "Megatron, dense, TP, FP8": Case("dense", f"{_TP} {_FP8}"),
    "Megatron, MoE, PP, FP8": Case("moe", f"{_PP} {_FP8}", micro_batches=3),
    "Megatron, MoE, TP, EP, offload, recompute": Case("moe", f"{_EP} {RECOMPUTE_LINE}"),
}


def measure(folder, names):
    """For each case and arm, what each rank found."""
    for name, config in MODELS.items():
        tiny_moe.write_model(folder / name)  # for its tokenizer
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / name)
    command = [sys.executable, "-m", "tests.engines.programs.peak_memory", *names]
    launch(command, folder, environment(folder, MEGATRON, SIMULATED_GPU, OMP_NUM_THREADS="1"))
    return json.loads((folder / "peaks.json").read_text())


def worst_rank(arms, stage):
    """Stock's bytes and `auto`'s, on the rank where `auto` compares worst."""
    pairs = zip(arms["stock"], arms["auto"], strict=True)
    return max(((stock["peaks"][stage], auto["peaks"][stage]) for stock, auto in pairs), key=lambda p: p[1] / p[0])
