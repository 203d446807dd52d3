"""Small models with no size that is a multiple of a tile, and the comparison of an engine with a trainer."""

import random

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.align.models import tiny
from tim_plugin import make_exact, score
from tim_plugin.engine.sampler import Sampling
from tim_plugin.engine.scheduler import Request, Scheduler
from tim_plugin.exact.model import kernels_of

VOCABULARY = 211
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 84, "intermediate_size": 107, "num_hidden_layers": 3}
_HEADS = {**_SIZES, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 14, "max_position_embeddings": 256}
_WINDOW = {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1}
FAMILIES = {
    "llama": _HEADS,
    "qwen2": _HEADS | _WINDOW,
    "qwen3": _HEADS,
    "qwen3_moe": _HEADS | {"moe_intermediate_size": 37, "num_experts_per_tok": 3, "norm_topk_prob": True},
    "mixtral": _HEADS | {"sliding_window": 23},
    "granitemoe": _HEADS | {"logits_scaling": 3.0, "residual_multiplier": 0.22, "attention_multiplier": 0.1},
    "gpt2": {"vocab_size": VOCABULARY, "n_embd": 84, "n_head": 6, "n_layer": 3, "n_positions": 256},
}
_DELTA_NET = _HEADS | {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 18,
    "linear_value_head_dim": 21,
}
HYBRIDS = {
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": {name: value for name, value in _DELTA_NET.items() if name != "intermediate_size"},
    "qwen3_next": _DELTA_NET,
}
FAMILIES |= HYBRIDS | {
    "gemma2": _HEADS | {"sliding_window": 19, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 14},
    "gpt_oss": _HEADS | {"sliding_window": 19},
}


def model_of(family, dtype=torch.float32, exact=True, device="cpu", **settings):
    model = tiny(family, dtype, **FAMILIES.get(family, {}) | settings).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("_proj_bias"):  # experts' biases start at zero
            torch.nn.init.normal_(parameter, std=0.2)
        if name.endswith("A_log"):  # as they start, most heads forget a token by the next
            torch.nn.init.uniform_(parameter, -6, 0)
    model.to(device)
    if exact:
        make_exact(model)
    return model


def with_vision_tower(family, dtype=torch.float32, **settings):
    """A stock Qwen3.5 as it is published, around the text model of `model_of`."""
    text = model_of(f"{family}_text", dtype, exact=False, **settings)
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
    tower |= {"out_hidden_size": text.config.hidden_size, "num_position_embeddings": 16}
    config = AutoConfig.for_model(family, text_config=text.config.to_dict(), vision_config=tower)
    model = AutoModelForImageTextToText.from_config(config, dtype=dtype).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    return model


def requests_for(count, new_tokens, seed=0, sampling=None, longest=70):
    """In groups of three with one prompt, as GRPO asks."""
    rng = random.Random(seed)
    prompts = [rng.choices(range(1, 96), k=rng.randint(1, longest)) for _ in range(count)]
    return [
        Request(prompts[index // 3], rng.randint(new_tokens // 2, new_tokens), sampling or Sampling(), index)
        for index in range(count)
    ]


def roll(model, requests, **options):
    scheduler = Scheduler(model, **options)
    scheduler.run(requests)
    return [request.trajectory() for request in requests], scheduler


def rollout_log_probs(trajectories):
    return torch.cat([torch.tensor(each.rollout_log_probs) for each in trajectories])


@torch.no_grad()
def trainer_log_probs(model, trajectories, layout):
    """Lined up with `rollout_log_probs`. An integer layout is `score` in batches of that size."""
    if isinstance(layout, int):
        batches = (trajectories[first : first + layout] for first in range(0, len(trajectories), layout))
        return torch.cat([row for batch in batches for row in score(model, batch)]).cpu()
    rows = [torch.tensor(each.token_ids, device=model.device) for each in trajectories]
    ids, positions = torch.cat(rows), torch.cat([torch.arange(len(row)) for row in rows]).to(model.device)
    if layout == "packed":
        logits = model(ids[None], position_ids=positions[None], use_cache=False).logits[0]
    else:
        pad = torch.nn.utils.rnn.pad_sequence
        mask = pad([torch.ones_like(row) for row in rows], True, padding_side="left")
        inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0), "use_cache": False}
        logits = model(pad(rows, True, padding_side="left"), **inputs).logits[mask.bool()]
    with kernels_of(model):
        chosen = logits.float().log_softmax(-1).gather(1, ids.roll(-1)[:, None])[:, 0].roll(1).cpu()
    return torch.where(torch.cat([torch.tensor(each.mask) for each in trajectories]) > 0, chosen, 0)
