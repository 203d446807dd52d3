"""The k3 that each precision switch leaves, between the built-in engine and a trainer on the same model."""

import argparse
import copy

import torch
from tabulate import tabulate

from benchmarks.hardware import describe
from tim_plugin import generate, score, use_fp32_lm_head
from tim_plugin.align.quantized import match_quantization
from tim_plugin.align.router import use_fp32_router
from tim_plugin.engine.weights import WeightLoader
from tim_plugin.hf.loading import load_model
from tim_plugin.hf.types import Model

_FORMATS = ("fp8_block", "int8_channel", "int4_group")
_PROMPT_TOKENS = 8


@torch.no_grad()
def k3(engine: Model, trainers: list[Model], args: argparse.Namespace) -> list[str]:
    """Of each trainer, on the same samples."""
    shape, random = (args.sequences, _PROMPT_TOKENS), torch.Generator().manual_seed(0)
    sampled = generate(engine, torch.randint(engine.config.vocab_size, shape, generator=random).tolist(), args.tokens)
    rollout = torch.cat([torch.tensor(each.rollout_log_probs) for each in sampled])
    gaps = [torch.cat(score(trainer, sampled)) - rollout for trainer in trainers]
    return [f"{(d.expm1() - d).sum() / sum(sum(each.mask) for each in sampled):.1e}" for d in gaps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--sequences", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--routers", action="store_true", help="for a MoE: only the row of fp32_router")
    args = parser.parse_args()

    def load(dtype: torch.dtype = torch.bfloat16) -> Model:
        use_fp32_lm_head(model := load_model(args.model, dtype))
        return model

    def both(model: Model) -> list[str]:
        return k3(model, [model], args)

    plain = load()
    rows, baseline = [], both(plain)
    if args.routers:
        use_fp32_router(plain)
        rows.append(["bf16", "`fp32_router`", *baseline, *both(plain)])
    else:
        rows.append(["bf16", "`fp16`", *baseline, *both(load(torch.float16))])
    for name in () if args.routers else _FORMATS:
        engine, matched = copy.deepcopy(plain), copy.deepcopy(plain)
        loader = WeightLoader(engine, name)
        loader.load(plain.state_dict().items())
        assert loader.scheme
        match_quantization(matched, loader.scheme)
        rows.append([f"`{name}`", "`match_quantization`", *k3(engine, [plain, matched], args)])
    print(f"{args.model} on {describe()}, with a float32 head throughout")
    print(tabulate(rows, ["engine", "switch", "k3 without", "k3 with"], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
