"""Peak memory of a forward and backward pass over two packed sequences, as they get longer."""

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from benchmarks.head_memory import PeakBytes
from tim_plugin import make_exact


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "head_dim": 64}
    config = Qwen3Config(**sizes, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    models = {
        name: AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device) for name in ("stock", "exact")
    }
    make_exact(models["exact"])
    for tokens in (1024, 2048, 4096, 8192, 16384):
        positions, peaks = torch.arange(tokens, device=device)[None] % (tokens // 2), []
        for name, model in models.items():
            with PeakBytes(*model.parameters()) as meter:
                model(positions % 64, position_ids=positions, use_cache=False).logits.sum().backward()
            model.zero_grad()
            peaks.append(f"{name} {meter.peak / 2**20:.0f} MiB, {meter.peak / tokens / 1024:.1f} KiB a token")
        print(f"{tokens} tokens: {'; '.join(peaks)}", flush=True)


if __name__ == "__main__":
    main()
