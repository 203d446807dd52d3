"""Peak memory of log-probs at a 150,000-token vocabulary: the float32 head against veRL's bf16 path."""

import argparse
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from verl.utils.torch_functional import logprobs_from_logits

from tim_plugin.align.head import fp32_linear
from tim_plugin.align.head_log_probs import head_log_probs


class PeakBytes(TorchDispatchMode):
    """The most bytes that new tensors held at once. A kernel's own scratch space is not seen."""

    def __init__(self, *existing: Tensor) -> None:
        super().__init__()
        self.live = {id(tensor.untyped_storage()): 0 for tensor in existing}
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, Tensor) and id(storage := tensor.untyped_storage()) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
                self.peak = max(self.peak, sum(self.live.values()))
        return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--hidden", type=int, default=64)
    args = parser.parse_args()
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    states = torch.randn(args.tokens, args.hidden, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.randn(150_000, args.hidden, dtype=torch.bfloat16, requires_grad=True)
    tokens = torch.randint(150_000, (args.tokens,))
    paths: dict[str, Callable[[], Tensor]] = {
        "veRL, bf16": lambda: logprobs_from_logits(states @ weight.T, tokens),
        "veRL on whole float32 logits": lambda: logprobs_from_logits(fp32_linear(states, weight), tokens),
        "head_log_probs": lambda: head_log_probs(states, weight, tokens)[0],
    }
    for backward in (False, True):
        peaks = {}
        for name, path in paths.items():
            with torch.set_grad_enabled(backward), PeakBytes(states, weight, tokens) as meter:
                if backward:
                    torch.autograd.grad(path().sum(), (states, weight))
                else:
                    path()
            peaks[name] = meter.peak
            label = "with backward" if backward else "forward"
            print(f"{name}, {label}: {meter.peak / 2**20:.0f} MiB, {meter.peak / peaks['veRL, bf16']:.2f}x")


if __name__ == "__main__":
    main()
