"""What recording adds to a rollout, and replay to a training step, as ratios of interleaved runs."""

import argparse
import statistics
from collections.abc import Callable
from contextlib import nullcontext

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from benchmarks.hardware import describe
from benchmarks.meters import samples
from tim_plugin import generate, record_routes, replay_routes


def compare(name: str, work: Callable[[bool], object], repeats: int) -> None:
    off, on = samples({"off": lambda: work(False), "on": lambda: work(True)}, 2 * repeats).values()
    # Over off, on, on, off, in which drift cancels.
    low, median, high = statistics.quantiles(sum(on[i : i + 2]) / sum(off[i : i + 2]) for i in range(0, len(on), 2))
    print(f"{name}: {median:.3f}x (quartiles {low:.3f} to {high:.3f}); {off[-1] * 1000:.0f} ms without")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--model", help="time only the rollout, on this pretrained MoE in bf16")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(describe(device))
    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        vocab_size=2048,
        hidden_size=args.hidden,
        moe_intermediate_size=args.hidden // 2,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_experts=16,
        num_experts_per_tok=4,
    )
    if args.model:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(device)
    else:
        model = AutoModelForCausalLM.from_config(config).to(device)
    ids = torch.randint(2048, (8, 64), device=device)
    compare("recording, rollout", lambda on: generate(model, ids[:, :16].tolist(), 16, routing_replay=on), args.repeats)
    if args.model:
        return

    with record_routes(model) as recorder, torch.no_grad():
        model(ids)
    routes = recorder.routes.to(recorder.layout.dtype)
    model.train().gradient_checkpointing_enable()

    def step(on: bool) -> None:
        with replay_routes(model, routes) if on else nullcontext():
            model(ids, labels=ids, use_cache=False).loss.backward()
        model.zero_grad()

    compare("replay, forward and backward", step, args.repeats)


if __name__ == "__main__":
    main()
