"""Small language models, trained here on English text so that they are as sure and unsure as real ones."""

import copy
import functools
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tim_plugin.hf.types import Model

START, VOCABULARY = 1, 192
_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 512}
_GROUPED = {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16}
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "qwen3": _GROUPED,
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "qwen3_moe": _GROUPED | {"moe_intermediate_size": 32, "num_experts": 8, "num_experts_per_tok": 2},
    "llama": _GROUPED | {"num_hidden_layers": 3},
    "gpt_neox": {"intermediate_size": 128},
    "mixtral": _GROUPED | {"intermediate_size": 48, "num_local_experts": 4, "num_experts_per_tok": 2},
}
UPDATES = 4


@functools.cache
def _text() -> str:
    return " ".join((Path(__file__).parents[2] / "LICENSE").read_text("ascii").lower().split())


@functools.cache
def _merges() -> dict[str, int]:
    pairs = Counter(_text()[index : index + 2] for index in range(len(_text()) - 1))
    return {pair: index for index, (pair, _) in enumerate(pairs.most_common(VOCABULARY - 128), 128)}


def encode(text: str, rng: random.Random | None = None) -> list[int]:
    """Characters, and merges of two. With `rng` a few merges are skipped, so a model learns other spellings too."""
    ids, index = [], 0
    while index < len(text):
        merged = _merges().get(text[index : index + 2]) if rng is None or rng.random() > 0.03 else None
        ids.append(merged or ord(text[index]))
        index += 2 if merged else 1
    return ids


def decode(ids: list[int]) -> str:
    pairs = list(_merges())
    return "".join(chr(token) if token < 128 else pairs[token - 128] for token in ids)


def passage(rng: random.Random, length: int) -> list[int]:
    start = rng.randrange(len(_text()) - 2 * length)
    return encode(_text()[start : start + 2 * length], rng)[:length]


@dataclass
class Checkpoints:
    """`versions` are float32 models, each one small update after the last."""

    architecture: str
    versions: list[Model]
    start: int = START
    passage: Callable[[random.Random, int], list[int]] = passage

    @property
    def is_moe(self) -> bool:
        return "num_experts_per_tok" in ARCHITECTURES.get(self.architecture, {})

    @property
    def has_rope(self) -> bool:
        return self.architecture != "gpt2"


def train(architecture: str, seed: int = 0, steps: int = 250, **settings: Any) -> Checkpoints:
    torch.manual_seed(seed)
    rng, special = random.Random(seed), {"bos_token_id": START, "eos_token_id": None, "pad_token_id": 0}
    settings = copy.deepcopy(_SIZES | ARCHITECTURES.get(architecture, {}) | settings)
    config = AutoConfig.for_model(architecture, vocab_size=VOCABULARY, **special, **settings)
    # Only eager attention applies a soft cap.
    kernels = {"experts_implementation": "eager", "attn_implementation": "eager" if architecture == "gemma2" else None}
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, **kernels)
    optimizer, versions = torch.optim.AdamW(model.parameters(), 5e-3), []
    for step in range(steps + UPDATES):
        optimizer.param_groups[0]["lr"] = 5e-3 if step < steps else 1e-3
        ids = torch.tensor([[START, *passage(rng, 79)] for _ in range(8)])
        torch.nn.functional.cross_entropy(model(input_ids=ids).logits[:, :-1].mT, ids[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step >= steps - 1:
            versions.append(copy.deepcopy(model).eval().requires_grad_(False))
    return Checkpoints(architecture, versions)


def pretrained(name: str, rate: float = 2e-5) -> Checkpoints:
    """A published model, and before it the same with one first step of Adam undone, as its older version."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = AutoTokenizer.from_pretrained(name)
    text = tokenizer(_text(), verbose=False)["input_ids"]

    def excerpt(rng: random.Random, length: int) -> list[int]:
        start = rng.randrange(len(text) - length)
        return text[start : start + length]

    older, ids = copy.deepcopy(model), torch.tensor([excerpt(random.Random(0), 128)])
    older(input_ids=ids, labels=ids).loss.backward()
    for weight in older.parameters():
        weight.data += rate * weight.grad.sign()
        weight.grad = None
    versions = [each.requires_grad_(False) for each in (older, model)]
    return Checkpoints(model.config.model_type, versions, tokenizer.bos_token_id, excerpt)
