"""A healthy engine and a healthy trainer in bfloat16. A fault is a subclass that overrides one step of either."""

from dataclasses import dataclass
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from benchmarks.doctor.unseen.checkpoints import Checkpoint

MAX_NEW_TOKENS = 52
Inputs = dict[str, Tensor]


@dataclass
class Rollout:
    prompt: list[int]
    response: list[int]
    log_probs: list[float]


def load(checkpoint: Checkpoint, attention: str) -> Any:
    """Matrix products take bfloat16 values, sum in float32 and round once, as a GPU's do. A CPU's own are slow."""
    model = AutoModelForCausalLM.from_pretrained(
        checkpoint.weights, dtype=torch.bfloat16, attn_implementation=attention
    )
    for module in model.modules():
        if isinstance(module, nn.Linear | Conv1D):
            for name, values in list(module.named_parameters()):
                setattr(module, name, nn.Parameter(values.float()))
            module.register_forward_pre_hook(lambda _, inputs: (inputs[0].float(),))
            if module is not model.lm_head or not checkpoint.fp32_lm_head:
                module.register_forward_hook(lambda _, __, output: output.bfloat16())
    if checkpoint.adapter:
        model = PeftModel.from_pretrained(model, checkpoint.adapter).get_base_model()
    return model.eval().requires_grad_(False)


def additive_mask(allowed: Tensor) -> Tensor:
    """From [rows, queries, keys] of booleans. Padding attends to itself, so that no softmax is empty."""
    allowed = allowed | torch.eye(allowed.shape[-1], dtype=torch.bool)
    zeros = torch.zeros(allowed.shape, dtype=torch.bfloat16)
    return zeros.masked_fill(~allowed, torch.finfo(torch.bfloat16).min)[:, None]


class _Side:
    attention: str

    def __init__(self, checkpoint: Checkpoint, temperature: float) -> None:
        self.checkpoint = checkpoint
        self.temperature = temperature
        self.tokenizer = AutoTokenizer.from_pretrained(checkpoint.tokenizer)
        self.pad_id = self.tokenizer.pad_token_id or self.tokenizer.eos_token_id
        self.model = load(checkpoint, self.attention)
        self.prepare()

    def prepare(self) -> None:
        """Changes the model once it is loaded."""

    def pad(self, rows: list[list[int]], side: str) -> tuple[Tensor, Tensor]:
        """The ids and their mask."""
        tensors = [torch.tensor(row) for row in rows]
        ids = pad_sequence(tensors, True, self.pad_id, side)
        mask = pad_sequence([torch.ones_like(row) for row in tensors], True, 0, side)
        return ids, mask

    def to_log_probs(self, logits: Tensor) -> Tensor:
        return (logits.float() / self.temperature).log_softmax(-1)


def _inputs(ids: Tensor, mask: Tensor) -> Inputs:
    return {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}


class Engine(_Side):
    """Decodes a batch with a KV cache, and reports log-probs after the temperature."""

    attention = "sdpa"

    def received(self, prompts: list[list[int]]) -> list[list[int]]:
        """The ids that the engine is sent."""
        return prompts

    def prefill_inputs(self, inputs: Inputs) -> Inputs:
        return inputs

    def reported(self, log_probs: Tensor, tokens: Tensor) -> Tensor:
        return log_probs.gather(1, tokens)

    def generate(self, prompts: list[list[int]]) -> list[Rollout]:
        ids, mask = self.pad(self.received(prompts), "left")
        output = self.model(**self.prefill_inputs(_inputs(ids, mask)), use_cache=True, logits_to_keep=1)
        rollouts = [Rollout(prompt, [], []) for prompt in prompts]
        for _ in range(MAX_NEW_TOKENS):
            log_probs = self.to_log_probs(output.logits[:, -1])
            tokens = torch.multinomial(log_probs.exp(), 1)
            for rollout, token, log_prob in zip(rollouts, tokens, self.reported(log_probs, tokens), strict=True):
                if self.tokenizer.eos_token_id not in rollout.response:
                    rollout.response.append(int(token))
                    rollout.log_probs.append(float(log_prob))
            positions = mask.sum(1, keepdim=True)
            mask = torch.cat([mask, torch.ones_like(tokens)], 1)
            output = self.model(
                tokens, attention_mask=mask, position_ids=positions, past_key_values=output.past_key_values
            )
        return rollouts


class Trainer(_Side):
    """Scores a batch in one pass, with prompts padded on the left and responses on the right."""

    attention = "eager"

    def forward_inputs(self, inputs: Inputs) -> Inputs:
        return inputs

    def score(self, rollouts: list[Rollout]) -> list[list[float]]:
        prompts, prompt_mask = self.pad([rollout.prompt for rollout in rollouts], "left")
        responses, response_mask = self.pad([rollout.response for rollout in rollouts], "right")
        inputs = _inputs(torch.cat([prompts, responses], 1), torch.cat([prompt_mask, response_mask], 1))
        output = self.model(**self.forward_inputs(inputs), use_cache=False, logits_to_keep=responses.shape[1] + 1)
        scores = self.to_log_probs(output.logits[:, :-1]).gather(2, responses[..., None])[..., 0]
        return [row[: len(rollout.response)].tolist() for row, rollout in zip(scores, rollouts, strict=True)]
