"""Tries exact mode on a small random model of every causal language model family in transformers.

`python -m tests.exact.families` writes the table in docs/support.md.
"""

import re
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.align import models
from tim_plugin import make_exact, self_test
from tim_plugin.exact.unsupported import REFUSED_FAMILIES, unsupported_reason

PAGE = Path(__file__).parents[2] / "docs" / "support.md"
FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
EXACT = "exact"
_TABLE = re.compile(r"^\| result in transformers .*\n(?:\|.*\n)+", re.MULTILINE)
_SMALL = models.SMALL | {
    "num_hidden_layers": 4,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "is_decoder": True,
    "rotary_dim": 8,
    "sliding_window": 9,  # shorter than the self-test's sequences
    **dict.fromkeys(["d_model", "n_embd", "decoder_ffn_dim", "ffn_dim", "word_embed_proj_dim", "embedding_size"], 32),
    **dict.fromkeys(["n_head", "decoder_attention_heads", "n_layer", "decoder_layers"], 2),
}
_SPECIAL = {
    "beam": {"num_hidden_layers": 3},
    "gemma4_text": {"num_hidden_layers": 12, "num_kv_shared_layers": 6, "enable_moe_block": True},
    "youtu": models.MLA,
}
# What the default config lacks, and a checkpoint's has.
_CONVOLUTIONS = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256}
_INDEXER |= {"indexer_budget": 64, "indexer_compress_ratio": 4}
_PUBLISHED = {
    **{family: {"head_dim": 128} for family in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "lfm2": _CONVOLUTIONS,
    "lfm2_moe": _CONVOLUTIONS,
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
}


def _shrunk(config, family):
    defaults = config.to_dict()
    settings = {key: value for key, value in _SMALL.items() if key in defaults}
    for name in config.sub_configs:
        if part := getattr(config, name, None):
            settings[name] = _shrunk(part, part.model_type)
    return _PUBLISHED.get(family, {}) | settings | models.FAMILIES.get(family, {}) | _SPECIAL.get(family, {})


def _small(family, dtype):
    config = AutoConfig.for_model(family, **_shrunk(AutoConfig.for_model(family), family))
    options = {"dtype": dtype, "attn_implementation": "eager", "experts_implementation": "eager"}
    with torch.device("meta"):
        assert AutoModelForCausalLM.from_config(config, **options).num_parameters() < 5e7, "it is not small"
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, **options).eval()
    for parameter in model.parameters():
        if not parameter.any():  # zeros would hide a bias, a gate or a router
            torch.nn.init.normal_(parameter, std=0.2)
    return model


def _refusal(family):
    """Of the family's default config, at its full size. Some of those that are refused by name have none."""
    if family in REFUSED_FAMILIES:
        return REFUSED_FAMILIES[family]
    with torch.device("meta"):
        return unsupported_reason(
            AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **_PUBLISHED.get(family, {})))
        )


@torch.no_grad()
def result_of(family):
    """`EXACT`, or why `make_exact` refuses it. It raises for a family that is accepted and is not exact."""
    if reason := _refusal(family):
        return f"refused: {reason}"
    model = _small(family, torch.float32)
    ids = models.token_ids(2, 40).clamp(min=3)
    expected = model(input_ids=ids, use_cache=False).logits
    make_exact(model)
    torch.testing.assert_close(model(input_ids=ids, use_cache=False).logits, expected, rtol=1e-3, atol=1e-3)
    self_test(model)
    model = _small(family, torch.bfloat16)
    make_exact(model)
    self_test(model)
    return EXACT


def documented():
    rows = re.findall(r"^\| (.*) \| (`.*`) \|$", _TABLE.search(PAGE.read_text())[0], re.MULTILINE)
    return {family: result for result, names in rows for family in re.findall(r"`([^`]+)`", names)}


def write_table():
    groups = defaultdict(list)
    for family in FAMILIES:
        groups[result_of(family)].append(f"`{family}`")
    rows = [f"| {result} | {', '.join(names)} |\n" for result, names in sorted(groups.items())]
    head = f"| result in transformers {transformers.__version__} | families |\n|---|---|\n"
    PAGE.write_text(_TABLE.sub(lambda _: head + "".join(rows), PAGE.read_text()))


if __name__ == "__main__":
    write_table()
