"""The checkpoints that the runs are at: published models, and some with a few optimizer steps on top."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.doctor.unseen.texts import LESSONS

GPT2 = "distilbert/distilgpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA_RANK = 8
LORA_ALPHA = 16
_STEPS = 4


@dataclass(frozen=True)
class Checkpoint:
    """`weights` and any `adapter` make up the policy after `version` steps. `start` is what the run began with."""

    weights: str
    tokenizer: str
    adapter: str | None = None
    start: str | None = None
    version: int = 0

    @property
    def is_chat(self) -> bool:
        return self.tokenizer == SMOL

    @property
    def fp32_lm_head(self) -> bool:
        """GPT-2's logits are so large that a bfloat16 head alone would be a mismatch."""
        return self.tokenizer == GPT2


def _gpt2(**settings: object) -> Any:
    return AutoModelForCausalLM.from_pretrained(GPT2, dtype=torch.float32, **settings)


def _save(model: Any, folder: Path) -> str:
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(GPT2).save_pretrained(folder)
    return str(folder)


def _train(model: Any, learning_rate: float) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], learning_rate)
    model.eval()
    for _ in range(_STEPS):
        for lesson in LESSONS:
            ids = tokenizer(lesson, return_tensors="pt").input_ids
            logits = model(ids).logits
            torch.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def _with_adapter(base: str, targets: list[str], folder: Path) -> Checkpoint:
    config = LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules=targets, task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config)
    _train(model, 1e-3).save_pretrained(folder, save_embedding_layers=False)
    return Checkpoint(base, GPT2, adapter=str(folder), version=_STEPS)


def _tuned(folder: Path) -> Checkpoint:
    return Checkpoint(_save(_train(_gpt2(), 3e-5), folder), GPT2, start=GPT2, version=_STEPS)


def _lora(folder: Path) -> Checkpoint:
    return _with_adapter(GPT2, ["c_attn", "c_proj", "c_fc"], folder)


def _untied_lora(folder: Path) -> Checkpoint:
    """The head has its own weights, as in most large models, and an adapter too."""
    model = _gpt2()
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    return _with_adapter(_save(model, folder / "base"), ["c_attn", "lm_head"], folder / "adapter")


@torch.no_grad()
def _layer_scaled(folder: Path) -> Checkpoint:
    """Its config divides layer n's attention scores by n + 1. The queries make up for that, so the model is as good."""
    model = _gpt2(scale_attn_by_inverse_layer_idx=True)
    width = model.config.n_embd
    for number, block in enumerate(model.transformer.h, 1):
        block.attn.c_attn.weight[:, :width] *= number
        block.attn.c_attn.bias[:width] *= number
    return Checkpoint(_save(model, folder), GPT2)


# Each is given a folder to write to.
MAKERS: dict[str, Callable[[Path], Checkpoint]] = {
    "gpt2": lambda _: Checkpoint(GPT2, GPT2),
    "smol": lambda _: Checkpoint(SMOL, SMOL),
    "tuned": _tuned,
    "lora": _lora,
    "untied-lora": _untied_lora,
    "layer-scaled": _layer_scaled,
}
