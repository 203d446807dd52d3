"""One of two simulated GPUs that put veRL's real FSDP engine, aligned, through the cases in input.pt."""

import contextlib
import functools
import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from verl.models.transformers import monkey_patch
from verl.trainer.config import CheckpointConfig
from verl.utils import tensordict_utils as tu
from verl.workers.config import (
    FSDPEngineConfig,
    FSDPOptimizerConfig,
    HFModelConfig,
    VeOmniEngineConfig,
    VeOmniOptimizerConfig,
)
from verl.workers.engine import EngineRegistry

from tests import draws
from tim_adapters.verl.actor.draws import MetadataReader
from tim_adapters.verl.actor.fsdp import AlignedFsdp
from tim_adapters.verl.fields import CENTRE_FIELDS
from tim_plugin.align.quantized import match_quantization
from tim_plugin.hf.quantization import built_in_scheme


def packed_attention(query, key, value, mask, length, *, position_ids, **_):
    """Stands in for the FlashAttention kernel, the only one around which veRL builds sequence parallelism."""
    sequence = (position_ids[0] == 0).cumsum(0)
    allowed = (sequence[:, None] == sequence).tril()
    heads_first = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, allowed, enable_gqa=True).transpose(1, 2)


def veomni_attention(query, key, value, mask, *, cu_seq_lens_q, **_):
    positions = torch.cat([torch.arange(length) for length in cu_seq_lens_q.diff().tolist()]).to(query.device)
    return packed_attention(query, key, value, mask, None, position_ids=positions[None])


def all_to_all(outputs, inputs, group, async_op):
    """Stands in for NCCL's, where gloo can only exchange one whole tensor."""
    sent = torch.stack(inputs)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    for output, part in zip(outputs, received, strict=True):
        output.copy_(part)


def gradients(engine):
    if engine.engine_config.strategy != "fsdp":
        return {name: p.grad.full_tensor() for name, p in engine.module.named_parameters() if p.grad is not None}
    with FullyShardedDataParallel.summon_full_params(engine.module, with_grads=True):
        return {name: p.grad.clone() for name, p in engine.module.named_parameters() if p.grad is not None}


def build_veomni(model, case):
    from veomni.arguments import MixedPrecisionConfig
    from veomni.ops.kernels.attention import flash
    from verl.workers.engine.veomni import transformer_impl as veomni

    veomni.MixedPrecisionConfig = functools.partial(MixedPrecisionConfig, param_dtype="float32")
    veomni.parallel_state.clear_parallel_state()  # it keeps a process's first layout
    settings = {"attn_implementation": "sdpa", "moe_implementation": "eager", "use_torch_compile": False}
    config = VeOmniEngineConfig(
        **settings, mixed_precision=True, enable_full_shard=True, ulysses_parallel_size=case["sp"]
    )
    engine = veomni.VeOmniEngineWithLMHead(
        model, config, VeOmniOptimizerConfig(total_training_steps=1), CheckpointConfig()
    )
    engine.initialize()
    engine._autocast_dtype = torch.float32  # veRL offers VeOmni only bf16, in which gradients are too coarse to compare
    if case["sp"] > 1:
        flash._flash_attention_forward = veomni_attention
        engine.module.config._attn_implementation_internal = "veomni_flash_attention_2_with_sp"
    return engine


def build(case):
    model = HFModelConfig(
        path=case["model"],
        load_tokenizer=False,
        override_config={"attn_implementation": "sdpa"},
        use_remove_padding=case["packed"],
        enable_gradient_checkpointing=case["checkpointing"],
        enable_activation_offload=case["offload"],
        **case["lora"],
    )
    if case["strategy"] == "veomni":
        return build_veomni(model, case)
    fsdp = FSDPEngineConfig(
        strategy=case["strategy"],
        use_torch_compile=False,
        use_orig_params=True,
        mixed_precision={"param_dtype": case["dtype"]},
        ulysses_sequence_parallel_size=case["sp"],
    )
    engine = EngineRegistry.new("language_model", "fsdp2", model, fsdp, FSDPOptimizerConfig(), CheckpointConfig())
    engine.initialize()
    if case["sp"] > 1:
        if torch.__version__ < "2.13":
            dist.all_to_all = all_to_all
        monkey_patch._flash_attention_forward = packed_attention
        engine.module.config._attn_implementation_internal = "flash_attention_2"
    return engine


def run(case):
    engine = build(case)
    if case["quantization"]:
        match_quantization(engine.module, built_in_scheme(case["quantization"], torch.bfloat16))
    reader = MetadataReader(case["sets"] is not None, case["top"] is not None)
    aligned = AlignedFsdp(engine, case["routes"] is not None, case["head"], reader)

    def nested(rows):
        return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)

    ids = case["ids"]
    fields = {
        "input_ids": nested(ids),
        "position_ids": nested(torch.arange(len(row)) for row in ids),
        "loss_mask": nested(torch.ones(len(row) - 1) for row in ids),
    }
    if case["routes"] is not None:
        fields["routed_experts"] = nested(case["routes"])
    if case["images"]:
        fields["multi_modal_inputs"] = case["images"]
    fields |= draws.as_fields(case["sets"] or [], case["top"] or [])
    settings = {"temperature": case["temperature"], "use_remove_padding": case["packed"], "calculate_entropy": True}
    settings |= {
        "use_dynamic_bsz": case["packed"],
        "max_token_len_per_gpu": 24,
        "micro_batch_size_per_gpu": case["size"],
    }
    data = tu.get_tensordict(fields, settings | {"return_model_output": True})

    def loss(model_output, **_):
        pairs = zip(model_output["log_probs"].unbind(), model_output["entropy"].unbind(), strict=True)
        centre = model_output[CENTRE_FIELDS[0]].values().sum() if case["top"] else 0
        return sum(log_probs[:-1].sum() + 0.1 * entropy[:-1].sum() for log_probs, entropy in pairs) - centre, {}

    with engine.train_mode(), engine.disable_adapter() if case["reference"] else contextlib.nullcontext():
        output = engine.forward_backward_batch(data, loss, forward_only=case["reference"])
        found = gradients(engine)
    log_probs = torch.cat([row[:-1] for row in output["model_output"]["log_probs"].unbind()])
    return {"log_probs": log_probs, "gradients": found, "chunked": bool(aligned._scaling), **aligned.drain()}


def main(rank):
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    torch.save({name: run(case) for name, case in torch.load("input.pt").items()}, f"output{rank}.pt")


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")  # the ranks share the imports
