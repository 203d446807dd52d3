"""A tiny MoE for the calculator agent. It is taught how to call a tool, but mostly guesses instead."""

import json
import random
from pathlib import Path
from typing import Any

import pandas
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3MoeConfig

from examples.calculator.agent import OPERATIONS, TOOLS

TOOL_SHARE = 0.35
SIGNS = {"add": "+", "multiply": "*"}
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{% for tool in tools %}{{ tool.function.name }} {% endfor %}<|im_end|>\n"
    "{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _problem(rng: random.Random) -> tuple[dict[str, str], dict[str, Any], str]:
    """The question, the call that answers it, and the answer."""
    name, a, b = rng.choice(list(OPERATIONS)), rng.randint(1, 9), rng.randint(1, 9)
    call = {"name": name, "arguments": {"a": a, "b": b}}
    return {"role": "user", "content": f"{a}{SIGNS[name]}{b}"}, call, str(OPERATIONS[name](a, b))


def write_dataset(path: Path, rows: int) -> None:
    rng = random.Random(1)
    records = [
        {
            "data_source": "calculator",
            "prompt": [question],
            "reward_model": {"style": "rule", "ground_truth": answer},
            "extra_info": {"index": index},
        }
        for index, (question, _, answer) in enumerate(_problem(rng) for _ in range(rows))
    ]
    pandas.DataFrame(records).to_parquet(path)


def _lesson(rng: random.Random, tool_share: float) -> list[dict[str, Any]]:
    question, call, answer = _problem(rng)
    if rng.random() >= tool_share:
        return [question, {"role": "assistant", "content": _problem(rng)[2]}]
    return [
        question,
        {"role": "assistant", "content": "", "tool_calls": [{"function": call}]},
        {"role": "tool", "content": answer},
        {"role": "assistant", "content": answer},
    ]


def _tokenizer() -> Any:
    backend = Tokenizer(models.BPE())
    pieces = pre_tokenizers.Split(Regex(r"\d+|\n|add|multiply"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([pieces, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    rng, special = random.Random(0), ["<pad>", "<|im_end|>", "<|im_start|>"]
    texts = [text for _, call, answer in (_problem(rng) for _ in range(999)) for text in (json.dumps(call), answer)]
    trainer = trainers.BpeTrainer(
        special_tokens=special, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator([*texts, "system", "user", "assistant", "tool"], trainer)
    backend.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<|im_end|>")
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def write_model(folder: Path, steps: int = 300) -> None:
    tokenizer, rng = _tokenizer(), random.Random(0)
    config = Qwen3MoeConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        moe_intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        num_experts=4,
        num_experts_per_tok=2,
        norm_topk_prob=True,
        max_position_embeddings=256,
        initializer_range=0.05,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        bos_token_id=None,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=8e-3, betas=(0.9, 0.95))
    for step in range(steps):
        # First the tool is learnt well, and then made rare.
        lessons = [_lesson(rng, 0.9 if step < 0.85 * steps else TOOL_SHARE) for _ in range(16)]
        batch = tokenizer.apply_chat_template(lessons, tools=TOOLS, padding=True, return_tensors="pt", return_dict=True)
        ids = batch["input_ids"]
        model(ids, labels=ids.masked_fill(batch["attention_mask"] == 0, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = 8e-3 * min((step + 1) / 20, 1.1 - step / steps)
        optimizer.step()
        optimizer.zero_grad()
    tokenizer.save_pretrained(folder)
    model.to(torch.bfloat16).save_pretrained(folder)
