"""The model that the engines run, and transformers in float32 as the reference for it."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tim_plugin.cli import demo_task

LAYERS, EXPERTS, TOP_K = 2, 8, 2
VOCABULARY = 16  # even, since tensor parallelism splits it
# vLLM has no MTP module for this family. With these keys, GLM's fits it.
AS_GLM = {
    "num_nextn_predict_layers": 1,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "first_k_dense_replace": 0,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
    "use_qk_norm": True,
}


def write_model(folder: Path, logit_offset: float = 0, **sizes: int) -> None:
    """The demo's model, with weights large enough that wrong weights or wrong experts show in the log-probs."""
    demo_task.write_tiny_moe(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([f"<{index}>" for index in range(len(tokenizer), VOCABULARY)])
    tokenizer.save_pretrained(folder)
    config = AutoConfig.from_pretrained(folder)
    config.update(
        {
            "vocab_size": VOCABULARY,
            "num_hidden_layers": LAYERS,
            "num_experts": EXPERTS,
            "num_experts_per_tok": TOP_K,
            "initializer_range": 0.1,
            "head_dim": 32,  # the least that vLLM's CPU attention accepts
            "norm_topk_prob": True,  # mbridge assumes it for this family
            **sizes,
        }
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        # Padding can be sampled, and a norm over its all-zero embedding would swamp Megatron's gradient.
        torch.nn.init.normal_(model.get_input_embeddings().weight, std=config.initializer_range)
    if logit_offset:  # large logits, as a trained model has, which bf16 rounds coarsely
        model.model.embed_tokens.weight.data[:, 0] = 1
        model.lm_head.weight.data[:, 0] = logit_offset
        model.lm_head.weight.data[config.eos_token_id, 0] = 0  # full-length answers, for a steady estimate
    model.save_pretrained(folder)


@torch.no_grad()
def score(folder: Path, sequences: list[Tensor], temperature: float = 1.0) -> list[tuple[Tensor, Tensor]]:
    """For each sequence, the log-probs [tokens - 1] and the routes [tokens, layers, top-k] under the saved weights."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    results = []
    for ids in sequences:
        output = model(ids[None], output_router_logits=True)
        log_probs = (output.logits[0, :-1] / temperature).log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        results.append((log_probs, torch.stack(output.router_logits, 1).topk(TOP_K).indices))
    return results


def favour_successors(folder: Path) -> None:
    """Each token then tends to be followed by the next id, so that even greedy answers vary."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.lm_head.weight.data[2:, 1:] += 1.5 * model.model.embed_tokens.weight.data[2:, 1:].roll(1, 0)
    model.save_pretrained(folder)


def write_draft(model: Path, folder: Path) -> None:
    """The model with weaker, renumbered experts: some of its proposals are good, and its routes are others."""
    draft = AutoModelForCausalLM.from_pretrained(model)
    for layer in draft.model.layers:
        for weight in layer.mlp.parameters():
            weight.data = weight.data.roll(1, 0)
        layer.mlp.experts.down_proj.data *= 0.5
    draft.save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)


def write_mtp(model: Path, folder: Path) -> None:
    """An MTP module that is a model's first layer, fed with the token's embedding alone."""
    weights = load_file(shutil.copytree(model, folder) / "model.safetensors")
    norm = weights["model.norm.weight"]
    mtp = {f"mtp.{name.removeprefix('model.')}": values for name, values in weights.items() if ".layers.0." in name}
    mtp |= {f"mtp.{name}.weight": norm.clone() for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    mtp["mtp.fc.weight"] = (
        torch.eye(len(norm), 2 * len(norm), dtype=norm.dtype) * weights["lm_head.weight"][:, 1:].std()
    )
    save_file(mtp, folder / "model.safetensors")


def write_glm_mtp(mtp: Path, folder: Path) -> None:
    """What `write_mtp` wrote, under GLM's names."""
    weights = load_file(shutil.copytree(mtp, folder) / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | AS_GLM | {"architectures": ["Glm4MoeForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    names = {
        "norm": "shared_head.norm",
        "pre_fc_norm_embedding": "enorm",
        "pre_fc_norm_hidden": "hnorm",
        "fc": "eh_proj",
    }
    layer = {f"{new}.weight": weights.pop(f"mtp.{old}.weight") for old, new in names.items()}
    layer |= {name.removeprefix("mtp.layers.0."): values for name, values in weights.items()}
    layer["mlp.gate.e_score_correction_bias"] = torch.zeros(EXPERTS)
    for part in ("gate", "up", "down"):
        layer[f"mlp.shared_experts.{part}_proj.weight"] = layer[f"mlp.experts.0.{part}_proj.weight"] * 0
    save_file({f"model.layers.{LAYERS}.{name}": values for name, values in layer.items()}, folder / "model.safetensors")
