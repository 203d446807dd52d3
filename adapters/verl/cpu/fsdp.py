"""veRL's FSDP2 backend, registered for the CPU."""

import torch
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from verl.workers.engine.base import EngineRegistry
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead, FSDPEngineWithValueHead


@EngineRegistry.register(model_type="language_model", backend="fsdp2", device="cpu")
class CpuBackend(FSDPEngineWithLMHead):
    def _build_fsdp_module(self, module: torch.nn.Module) -> torch.nn.Module:
        # A forward-only model, such as the reference, is offloaded to pinned memory, which needs an accelerator.
        forward_only = self.engine_config.forward_only
        object.__setattr__(self.engine_config, "forward_only", False)  # the config is frozen
        try:
            return super()._build_fsdp_module(module)
        finally:
            object.__setattr__(self.engine_config, "forward_only", forward_only)
            if getattr(self, "scaler", None) is not None:  # veRL's is for CUDA, and so has switched itself off
                self.scaler = ShardedGradScaler("cpu")


@EngineRegistry.register(model_type="value_model", backend="fsdp2", device="cpu")
class CpuValueBackend(FSDPEngineWithValueHead):
    def _build_module(self) -> torch.nn.Module:
        # veRL's own loader insists on FlashAttention.
        from transformers import AutoModelForTokenClassification

        config = self.model_config.hf_config
        config.num_labels = 1
        config.classifier_dropout = 0.0
        return AutoModelForTokenClassification.from_pretrained(
            self.model_config.local_path, config=config, dtype=torch.float32, attn_implementation="sdpa"
        )
