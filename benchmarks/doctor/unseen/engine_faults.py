"""Engines that are wrong as a report describes. `cases.py` names the reports."""

from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.doctor.unseen.sides import Engine, Inputs, Rollout, additive_mask


def _adapted(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, LoraLayer)]


class AdapterMatchesNothing(Engine):
    """The adapter's keys have another prefix than the engine's modules, so it loads and is applied nowhere."""

    def prepare(self) -> None:
        for layer in _adapted(self.model):
            layer.enable_adapters(False)


class AdapterMergedAndApplied(Engine):
    """The sync of the base weights sends them with the adapter merged in, and the engine applies it on top."""

    def prepare(self) -> None:
        for layer in _adapted(self.model):
            weight = layer.base_layer.weight
            weight.copy_((weight + layer.get_delta_weight("default")).bfloat16())


class SecondStageNeverSynced(Engine):
    """Both pipeline stages publish their layers under local numbers. The first wins, and the rest is never updated."""

    def prepare(self) -> None:
        start = AutoModelForCausalLM.from_pretrained(self.checkpoint.start, dtype=torch.bfloat16)
        blocks = self.model.transformer.h
        for index in range(len(blocks) // 2, len(blocks)):
            blocks[index].load_state_dict(start.transformer.h[index].state_dict())


class SquareWeightNotTransposed(Engine):
    """The converter leaves out a transpose, which no shape check sees where the matrix is square."""

    def prepare(self) -> None:
        for block in self.model.transformer.h:
            weight = block.attn.c_proj.weight
            weight.copy_(weight.T.clone())


class InterleavedRope(Engine):
    """RoPE pairs dimension 2i with 2i + 1, where the model pairs i with i + half.

    Putting each head's even dimensions first, in both queries and keys, makes the stock kernel do just that.
    """

    def prepare(self) -> None:
        for layer in self.model.model.layers:
            attention = layer.self_attn
            for projection in (attention.q_proj, attention.k_proj):
                heads = projection.weight.unflatten(0, (-1, attention.head_dim))
                projection.weight.copy_(torch.cat([heads[:, 0::2], heads[:, 1::2]], 1).flatten(0, 1))


class PrefillIgnoresCachedBlocks(Engine):
    """A repeated prompt hits the prefix cache. Its last tokens are then prefilled alone, with positions from 0.

    Decoding reads the whole cache, at the right positions.
    """

    block_size = 16

    def prefill_inputs(self, inputs: Inputs) -> Inputs:
        ids = inputs["input_ids"]
        is_real = inputs["attention_mask"].bool()
        positions = inputs["position_ids"].clone()
        allowed = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).tril() & is_real[:, None]
        for row in range(1, len(ids)):
            if ids[row].equal(ids[row - 1]):
                length = int(is_real[row].sum())
                cached = (length - 1) // self.block_size * self.block_size
                tail = ids.shape[1] - length + cached
                allowed[row, tail:, :tail] = False
                positions[row, tail:] -= cached
        return inputs | {"attention_mask": additive_mask(allowed), "position_ids": positions}


class ZeroUnderSpeculation(Engine):
    """Speculative decoding samples rightly, and reports a probability of 1 for every token."""

    def reported(self, log_probs: Tensor, tokens: Tensor) -> Tensor:
        return torch.zeros(tokens.shape)


class FirstEntryReported(Engine):
    """The log-prob is the first entry of each position's top log-probs, which is the likeliest token's."""

    def reported(self, log_probs: Tensor, tokens: Tensor) -> Tensor:
        return log_probs.amax(1, keepdim=True)


class TemperatureTwice(Engine):
    """The sampler divides by the temperature, and so does its backend."""

    def to_log_probs(self, logits: Tensor) -> Tensor:
        return super().to_log_probs(logits / self.temperature)


class StaleAllowedTokens(Engine):
    """Three rows of the batch are recycled, and keep the `allowed_token_ids` of the requests that had them."""

    recycled = (2, 7, 9)

    def prepare(self) -> None:
        answers = [" A", " B", " C", " D", " yes", " no", ".", ",", "\n", *(f" {digit}" for digit in range(10))]
        self.banned = torch.ones(self.model.config.vocab_size, dtype=torch.bool)
        self.banned[[self.tokenizer.encode(answer)[0] for answer in answers]] = False

    def to_log_probs(self, logits: Tensor) -> Tensor:
        logits = logits.clone()
        for row in self.recycled:
            logits[row, self.banned] = -torch.inf
        return super().to_log_probs(logits)


class PaddingSentAsText(Engine):
    """The padded batch is decoded to text for the engine, pad tokens and all. The trainer masks them."""

    def received(self, prompts: list[list[int]]) -> list[list[int]]:
        padded, _ = self.pad(prompts, "left")
        return padded.tolist()


class PromptNotTruncated(Engine):
    """The run keeps the last `max_prompt_length` tokens of each prompt, but sends the engine the whole text."""

    max_prompt_length = 40

    def generate(self, prompts: list[list[int]]) -> list[Rollout]:
        rollouts = super().generate(prompts)
        for rollout in rollouts:
            rollout.prompt = rollout.prompt[-self.max_prompt_length :]
        return rollouts
