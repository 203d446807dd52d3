"""The starting models, the engines that sample from them, and the judge."""

import copy
from pathlib import Path
from statistics import fmean

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config, Qwen3MoeConfig

from benchmarks.collapse import task
from benchmarks.collapse.grid import Setting
from tim_plugin import generate, make_exact
from tim_plugin.hf.types import Model

_SIZES = {
    "vocab_size": len(task.WORDS),
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 64,
    "initializer_range": 0.08,
    "pad_token_id": task.PAD,
    "eos_token_id": task.END,
    "bos_token_id": None,
}
_EXPERTS = {"moe_intermediate_size": 32, "num_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": True}
_SUPERVISED_BATCH, _SUPERVISED_RATE = 32, 3e-3


def write_start(folder: Path, kind: str, seed: int, setting: Setting) -> None:
    """A two-layer Qwen3 or Qwen3-MoE that has been shown the answers to the shorter prompts, and its tokenizer."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(
        Qwen3MoeConfig(**_SIZES, **_EXPERTS) if kind == "moe" else Qwen3Config(**_SIZES)
    )
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for step in range(setting.supervised_steps):
        prompts = task.prompts(_SUPERVISED_BATCH, setting.supervised_longest, f"supervised/{seed}/{step}")
        ids = [torch.tensor(prompt + task.answer(prompt)) for prompt in prompts]
        labels = [torch.tensor([-100] * len(prompt) + task.answer(prompt)) for prompt in prompts]
        optimizer.param_groups[0]["lr"] = _SUPERVISED_RATE * min(1, 2 * (1 - step / setting.supervised_steps))
        model(input_ids=pad_sequence(ids, True), labels=pad_sequence(labels, True, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)

    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(task.WORDS)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<|im_end|>", unk_token="<unk>"
    )
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)


def load(folder: Path | str, dtype: torch.dtype = torch.float32) -> Model:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def plain_copy(model: Model) -> Model:
    """The same weights, with none of the plugin's changes to the forward pass."""
    plain = AutoModelForCausalLM.from_config(copy.deepcopy(model.config), dtype=model.dtype)
    plain.load_state_dict(model.state_dict())
    plain.generation_config = model.generation_config
    return plain


def judge(model: Model, setting: Setting) -> float:
    """The share of a fixed set of prompts that these float32 weights answer, on the exact engine at temperature 1."""
    model = plain_copy(model)
    make_exact(model)
    prompts = task.prompts(setting.judged_prompts, setting.longest, "judge")
    sampled = generate(model, prompts, setting.longest + 1)
    return fmean(task.reward(prompt, each.token_ids) for prompt, each in zip(prompts, sampled, strict=True))
