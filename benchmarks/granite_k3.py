"""How far routing replay with the float32 head cuts k3 on a real MoE, pooled over seeds."""

import argparse

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from tim_plugin import use_fp32_lm_head
from tim_plugin.cli.probe import PROMPTS, encode_prompt
from tim_plugin.engine.sampler import Sampling
from tim_plugin.probe import measure, sample


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--max-new-tokens", type=int, default=72)
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    prompts = [encode_prompt(tokenizer, text) for text in PROMPTS]
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    pooled = []
    for fixed in (False, True):
        if fixed:
            use_fp32_lm_head(model)
        seeds = tqdm(args.seeds, "seeds", leave=False, disable=None)
        rollouts = (sample(model, prompts, args.max_new_tokens, Sampling(), seed, fixed) for seed in seeds)
        rows = [measure(model, rollout, routes=fixed) for rollout in rollouts]
        tokens = sum(row.tokens for row in rows)
        pooled.append(sum(row.metrics["tim/k3"] * row.tokens for row in rows) / tokens)
        print(f"{'both fixes' if fixed else 'no fix'}: k3 {pooled[-1]:.3e} over {tokens} tokens", flush=True)
    print(f"cut: {pooled[0] / pooled[1]:.2f}x")


if __name__ == "__main__":
    main()
