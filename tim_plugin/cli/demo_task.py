"""The demo's task and model. The prompt names a digit, and the reward is the share of the answer that repeats it."""

import random
from pathlib import Path

from tim_plugin.cli.probe import encode_prompt
from tim_plugin.engine.sampler import Sampling
from tim_plugin.hf.dropout import dropout_settings
from tim_plugin.hf.loading import load_model, load_pretrained
from tim_plugin.probe import ProbeReport, probe

RESPONSE_TOKENS = 8
_DIGITS = "123"
_PROMPT = "Repeat this digit : {digit}"
# The prompt as it is, for models with no chat template of their own too.
_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def compute_score(solution_str: str, ground_truth: str, **_: object) -> float:
    """This is veRL's reward function."""
    return min(1.0, solution_str.split().count(ground_truth) / RESPONSE_TOKENS)


def _prompts(count: int, filler: int) -> list[str]:
    """Each ends in its digit, after up to `filler` random words."""
    rng = random.Random(0)
    words = _PROMPT.split()[:-2]
    digits = rng.choices(_DIGITS, k=count)
    return [" ".join([*rng.choices(words, k=rng.randint(0, filler)), _PROMPT.format(digit=digit)]) for digit in digits]


def write_dataset(path: Path, rows: int, filler: int = 0) -> None:
    import pandas

    records = [
        {
            "data_source": "repeat",
            "prompt": [{"role": "user", "content": prompt}],
            "reward_model": {"style": "rule", "ground_truth": prompt[-1]},
            "extra_info": {"index": index},
        }
        for index, prompt in enumerate(_prompts(rows, filler))
    ]
    pandas.DataFrame(records).to_parquet(path)


def write_tiny_moe(folder: Path) -> None:
    """Writes a random two-layer Qwen3-MoE with a word-level tokenizer."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3MoeConfig

    # veRL expects any Qwen tokenizer to have this end token and a newline.
    words = ["<pad>", "<|im_end|>", "<unk>", "\n", *_DIGITS, *_PROMPT.split()[:-1]]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<|im_end|>", unk_token="<unk>"
    )
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)
    config = Qwen3MoeConfig(
        vocab_size=len(words),
        hidden_size=64,
        intermediate_size=128,
        moe_intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        num_experts=4,
        num_experts_per_tok=2,
        max_position_embeddings=256,
        initializer_range=0.1,  # at the default, the prompt barely reaches the logits, and learning takes far longer
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def probe_model(folder: Path, count: int, filler: int) -> ProbeReport:
    tokenizer = load_pretrained("AutoTokenizer", folder)
    prompts = [encode_prompt(tokenizer, prompt) for prompt in _prompts(count, filler)]
    return probe(lambda dtype: load_model(folder, dtype), prompts, RESPONSE_TOKENS, Sampling())


def write_pretrained(name: str, folder: Path) -> None:
    """Writes a local copy of a pretrained model, so that the run itself needs no network."""
    model = load_model(name, "auto")
    tokenizer = load_pretrained("AutoTokenizer", name)
    # Dropout would be a mismatch of its own: the update has it, and neither the rollout nor the recompute does.
    model.config.update(dict.fromkeys(dropout_settings(model.config), 0.0))
    if not hasattr(model.config, "num_key_value_heads"):  # veRL reads it, and GPT-2 has none
        model.config.num_key_value_heads = model.config.num_attention_heads
    tokenizer.chat_template = tokenizer.chat_template or _TEMPLATE
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model.save_pretrained(folder)
    if "ForCausalLM" not in model.config.architectures[0]:  # veRL would load GPT2LMHeadModel without its head
        model.config.architectures = [f"{type(model.base_model).__name__.removesuffix('Model')}ForCausalLM"]
        model.config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
