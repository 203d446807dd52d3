"""Trainers that are wrong as a report describes. `cases.py` names the reports."""

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from benchmarks.doctor.unseen.checkpoints import LORA_ALPHA
from benchmarks.doctor.unseen.sides import Inputs, Trainer, additive_mask


class NoPositionIds(Trainer):
    """The pass gets a mask but no positions, so left padding moves a row's absolute positions."""

    def forward_inputs(self, inputs: Inputs) -> Inputs:
        return {"input_ids": inputs["input_ids"], "attention_mask": inputs["attention_mask"]}


class NoAttentionMask(Trainer):
    """The pass gets only the ids, so a row attends to its left padding."""

    def forward_inputs(self, inputs: Inputs) -> Inputs:
        return {"input_ids": inputs["input_ids"]}


class NotCausal(Trainer):
    """The kernel is given a mask with no causal part, and so does not apply its own."""

    attention = "sdpa"

    def forward_inputs(self, inputs: Inputs) -> Inputs:
        is_real = inputs["attention_mask"].bool()
        allowed = is_real[:, None].expand(-1, is_real.shape[1], -1)
        return inputs | {"attention_mask": additive_mask(allowed)}


class PaddedVocabulary(Trainer):
    """The head is padded with zeros to a multiple of 128 rows, and the softmax runs over those too."""

    def to_log_probs(self, logits: Tensor) -> Tensor:
        return super().to_log_probs(nn.functional.pad(logits, (0, -logits.shape[-1] % 128)))


class GatheredLogitsTakenForShards(Trainer):
    """Two ranks each hold all logits, and the vocabulary-parallel cross-entropy sums over both: it is off by log 2."""

    def to_log_probs(self, logits: Tensor) -> Tensor:
        return super().to_log_probs(torch.cat([logits, logits], -1))


class HeadAdapterSkipped(Trainer):
    """A fused loss reads `lm_head.weight`, which is the frozen base of a head that has an adapter."""

    def prepare(self) -> None:
        self.model.lm_head = self.model.lm_head.base_layer


class AlphaNotDividedByRank(Trainer):
    """The adapter is scaled by alpha, where its config means alpha / rank."""

    def prepare(self) -> None:
        for module in self.model.modules():
            if isinstance(module, LoraLayer):
                module.scaling["default"] = LORA_ALPHA


class LayerScaleIgnored(Trainer):
    """The fused attention kernel is not given the config's scale, and takes 1 / sqrt(head size)."""

    attention = "sdpa"

    def prepare(self) -> None:
        for block in self.model.transformer.h:
            block.attn.scaling = block.attn.head_dim**-0.5


class BiasAddedOnEachRank(Trainer):
    """Both tensor-parallel ranks add the output projections' biases before the all-reduce."""

    def prepare(self) -> None:
        for block in self.model.transformer.h:
            block.attn.c_proj.bias.mul_(2)
            block.mlp.c_proj.bias.mul_(2)


class FinalNormSkipped(Trainer):
    """The last layer's output goes straight into the head."""

    def prepare(self) -> None:
        self.model.transformer.ln_f = nn.Identity()


class FourBitBase(Trainer):
    """QLoRA: the trainer holds the base in NF4, while the engine and the checkpoint have it in 16 bits."""

    block_size = 64

    def prepare(self) -> None:
        levels = _normal_float_levels()
        for module in self.model.modules():
            if isinstance(module, LoraLayer):
                weight = module.base_layer.weight.T  # GPT-2 stores [inputs, outputs]
                blocks = weight.reshape(-1, self.block_size)
                scales = blocks.abs().amax(1, keepdim=True)
                nearest = torch.bucketize(blocks / scales, (levels[1:] + levels[:-1]) / 2)
                weight.copy_((levels[nearest] * scales).bfloat16().view(weight.shape))


def _normal_float_levels() -> Tensor:
    """Sixteen quantiles of a normal distribution, from -1 to 1: seven below zero, zero, and eight above."""
    outermost = 1 - (1 / 32 + 1 / 30) / 2
    below = -torch.special.ndtri(torch.linspace(outermost, 0.5, 8))
    above = torch.special.ndtri(torch.linspace(0.5, outermost, 9))[1:]
    return torch.cat([below, above]) / above[-1]


class DropoutOn(Trainer):
    """The model scores in training mode, with the dropout rates of its config."""

    def prepare(self) -> None:
        self.model.train()
