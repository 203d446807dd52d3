"""Peak memory of log-probs at a 150,000-token vocabulary: the float32 head against veRL's bf16 path."""

import argparse
from collections.abc import Callable

import torch
from tabulate import tabulate
from torch import Tensor
from tqdm import tqdm
from verl.utils.torch_functional import logprobs_from_logits

from benchmarks.meters import peak_bytes
from tim_plugin.align.head import fp32_linear
from tim_plugin.align.head_log_probs import head_log_probs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--hidden", type=int, default=64)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_default_device(device)
    states = torch.randn(args.tokens, args.hidden, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.randn(150_000, args.hidden, dtype=torch.bfloat16, requires_grad=True)
    tokens = torch.randint(150_000, (args.tokens,))
    paths: dict[str, Callable[[], Tensor]] = {
        "veRL, bf16": lambda: logprobs_from_logits(states @ weight.T, tokens),
        "veRL on whole float32 logits": lambda: logprobs_from_logits(fp32_linear(states, weight), tokens),
        "head_log_probs": lambda: head_log_probs(states, weight, tokens)[0],
    }

    def peaks(path: Callable[[], Tensor]) -> list[int]:
        calls = (torch.no_grad()(path), lambda: torch.autograd.grad(path().sum(), (states, weight)))
        return [peak_bytes(call, device) for call in calls]

    found = {name: peaks(path) for name, path in tqdm(paths.items(), leave=False, disable=None)}
    rows = [
        [name, forward / 2**20, forward / found["veRL, bf16"][0], both / 2**20, both / found["veRL, bf16"][1]]
        for name, (forward, both) in found.items()
    ]
    headers = ["log-probs by", "forward, MiB", "ratio", "with backward, MiB", "ratio"]
    print(tabulate(rows, headers, floatfmt=("", ".0f", ".2f", ".0f", ".2f")))


if __name__ == "__main__":
    main()
