"""Peak memory of a forward and backward pass over two packed sequences, as they get longer."""

from functools import partial

import torch
from tabulate import tabulate
from tqdm import tqdm
from transformers import AutoModelForCausalLM, Qwen3Config

from benchmarks.meters import peak_bytes
from tim_plugin import make_exact


def step(model: torch.nn.Module, positions: torch.Tensor) -> None:
    model(positions % 64, position_ids=positions, use_cache=False).logits.sum().backward()
    model.zero_grad()


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "head_dim": 64}
    config = Qwen3Config(**sizes, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    models = {
        name: AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device) for name in ("stock", "exact")
    }
    make_exact(models["exact"])
    rows = []
    for tokens in tqdm((1024, 2048, 4096, 8192, 16384), leave=False, disable=None):
        positions = torch.arange(tokens, device=device)[None] % (tokens // 2)
        peaks = [peak_bytes(partial(step, model, positions), device) for model in models.values()]
        rows.append([tokens, *(peak / tokens / 1024 for peak in peaks)])
    print(tabulate(rows, ["tokens", *(f"{name}, KiB a token" for name in models)], floatfmt=".1f"))


if __name__ == "__main__":
    main()
