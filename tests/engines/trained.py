"""Small models of the newer families, in their published form, trained until a token depends on far earlier ones."""

import json
import sys
from pathlib import Path

import torch
from torch.nn import functional

from tests.engines import tiny_moe, tiny_vlm
from tests.exact.models import model_of, with_vision_tower
from tim_plugin import make_exact

_FIRST = 4  # the ids below are special
_SIZES = {"vocab_size": tiny_moe.VOCABULARY, "hidden_size": 64, "max_position_embeddings": 4096, "head_dim": 32}
_SIZES |= {"num_attention_heads": 4, "initializer_range": 0.05, "eos_token_id": 1}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
_HYBRID = _SIZES | {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "mrope_interleaved": True},
}
_EXPERTS = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
SETTINGS = {
    "qwen3_5": _HYBRID | {"intermediate_size": 128},
    "qwen3_5_moe": _HYBRID | _EXPERTS,
    "qwen3_next": _HYBRID | _EXPERTS | {"rope_parameters": _ROPE},
    "gpt_oss": _SIZES | {"num_hidden_layers": 2, "intermediate_size": 64, "sliding_window": 48},
}


def texts(rows, length, seed):
    """Each row has its own frequencies of tokens, which only a long memory can learn."""
    generator = torch.Generator().manual_seed(seed)
    weights = (1.5 * torch.randn(rows, tiny_moe.VOCABULARY - _FIRST, generator=generator)).exp()
    return weights.multinomial(length, replacement=True, generator=generator) + _FIRST


def _build(family):
    if family.startswith("qwen3_5"):
        return with_vision_tower(family, **SETTINGS[family])
    return model_of(family, exact=False, **SETTINGS[family])


def write_trained(folder, family, steps=60):
    """Trains on the exact kernels. Returns the loss on new rows; it is log 12 = 2.48 without a memory."""
    model = _build(family).train()
    make_exact(model)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    losses = []
    for step in range(steps):
        ids = texts(8, 96, seed=step)
        loss = functional.cross_entropy(model(ids, use_cache=False).logits[:, :-1].mT, ids[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    tiny_moe.write_model(folder)  # for its tokenizer
    stock = _build(family)
    stock.load_state_dict(model.state_dict())
    stock.to(torch.bfloat16).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    if family != "gpt_oss":  # the published configs have this, SGLang needs it, and transformers does not write it
        config.get("text_config", config)["full_attention_interval"] = 4
    (folder / "config.json").write_text(json.dumps(config))
    return sum(losses[-10:]) / 10


def write_with_processor(folder, family):
    """Untrained. With a processor, veRL gives the model positions on four axes, as for a published checkpoint."""
    tokenizer = tiny_vlm.write_processor(folder).tokenizer
    model = with_vision_tower(family, torch.bfloat16, **SETTINGS[family] | {"vocab_size": len(tokenizer)})
    like = tiny_vlm.make_config(tokenizer)
    model.config.update({key: value for key, value in like.to_dict().items() if key.endswith("_token_id")})
    model.config.text_config.full_attention_interval = 4
    model.save_pretrained(folder)


if __name__ == "__main__":  # the processor needs torchvision, which only the engines' path has
    write_with_processor(Path(sys.argv[1]), sys.argv[2])
