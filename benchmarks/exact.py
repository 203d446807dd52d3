"""Exact mode beside stock transformers on a pretrained model, as ratios of interleaved runs."""

import argparse
import copy
import random
from collections.abc import Callable
from functools import partial

import torch
from tabulate import tabulate
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.hardware import describe
from benchmarks.meters import medians
from tim_plugin import Trajectory, make_exact, score, self_test
from tim_plugin.engine.sampler import Sampling
from tim_plugin.engine.scheduler import Request, Scheduler
from tim_plugin.engine.selftest import enable_graphs
from tim_plugin.hf.types import Model

Work = list[tuple[list[int], int]]
_MICRO_BATCH = 8


def workload(prompts: int, longest: int, samples: int = 1, ragged: bool = True, vocabulary: int = 20_000) -> Work:
    """Prompts of 8 to `longest` tokens, each with the number of tokens to sample: 8 to `longest`, or half of that."""
    rng, work = random.Random(0), []
    for _ in range(prompts):
        prompt = [rng.randrange(100, vocabulary) for _ in range(rng.randint(8, longest))]
        lengths = [rng.randint(8, longest) for _ in range(samples)]
        work += [(prompt, length if ragged else longest // 2) for length in lengths]
    return work


def exact_twin(stock: Model) -> Model:
    """On the same weights in memory, so that neither arm pays for paging them in."""
    exact = copy.deepcopy(stock, {id(parameter): parameter for parameter in stock.parameters()})
    make_exact(exact)
    return exact


def roll(scheduler: Scheduler, work: Work) -> list[Trajectory]:
    requests = [Request(prompt, length, Sampling(), seed) for seed, (prompt, length) in enumerate(work)]
    scheduler.run(requests)
    return [request.trajectory() for request in requests]


def transformers_generate(model: Model, work: Work) -> None:
    """One left-padded batch, which runs until its longest answer ends."""
    pad = torch.nn.utils.rnn.pad_sequence
    ids = pad([torch.tensor(prompt) for prompt, _ in work], True, padding_side="left").to(model.device)
    tokens = max(length for _, length in work)
    options = {"do_sample": True, "top_k": 0, "eos_token_id": None, "pad_token_id": 0, "max_new_tokens": tokens}
    assert model.generate(ids, attention_mask=ids > 0, **options).shape[1] == ids.shape[1] + tokens


def micro_batches(trajectories: list[Trajectory]) -> list[list[Trajectory]]:
    return [trajectories[first : first + _MICRO_BATCH] for first in range(0, len(trajectories), _MICRO_BATCH)]


@torch.no_grad()
def recompute(model: Model, trajectories: list[Trajectory]) -> Tensor:
    return torch.cat([row for batch in micro_batches(trajectories) for row in score(model, batch)]).cpu()


def bench_equality(engines: dict[str, Scheduler], args: argparse.Namespace) -> None:
    for name, engine in engines.items():
        trajectories = roll(engine, workload(16, args.longest))
        rollout = torch.cat([torch.tensor(each.rollout_log_probs) for each in trajectories])
        differing = int((recompute(engine.model, trajectories) != rollout).sum())
        print(f"{name}: {differing} of {sum(sum(each.mask) for each in trajectories)} log-probs differ")
        assert name == "stock" or not differing


def bench_training(engines: dict[str, Scheduler], args: argparse.Namespace) -> None:
    ids = torch.randint(20_000, (args.batch, args.length), device=engines["stock"].model.device)

    def step(model: Model) -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
        model.zero_grad()

    arms = {name: (lambda model=engine.model: step(model)) for name, engine in engines.items()}
    report(f"forward and backward, {args.batch} x {args.length} tokens", medians(arms, args.repeats))
    with torch.no_grad():
        arms = {name: (lambda model=engine.model: model(ids, use_cache=False)) for name, engine in engines.items()}
        report("forward alone", medians(arms, args.repeats))


def bench_rollout(engines: dict[str, Scheduler], args: argparse.Namespace) -> None:
    for ragged in (True, False):
        work = workload(32, args.longest, ragged=ragged)
        arms: dict[str, Callable[[], object]] = {
            "transformers": partial(transformers_generate, engines["stock"].model, work)
        }
        arms |= {name: partial(roll, engine, work) for name, engine in engines.items()}
        print(f"rollout of 32 mixed prompts, {'mixed answers' if ragged else 'answers of one length'}")
        print_throughput(medians(arms, args.repeats), work)


def print_throughput(seconds: dict[str, float], work: Work) -> None:
    tokens, (base, *_) = sum(length for _, length in work), seconds
    rows = [[name, tokens / value, seconds[base] / value] for name, value in seconds.items()]
    print(tabulate(rows, ["", "tokens a second", f"over {base}"], floatfmt=("", ".0f", ".2f")))


def bench_step(engines: dict[str, Scheduler], args: argparse.Namespace) -> None:
    def step(name: str) -> None:
        model, trajectories = engines[name].model, roll(engines[name], workload(4, args.longest, samples=4))
        if name == "stock":
            recompute(model, trajectories)
        for batch in micro_batches(trajectories):
            torch.cat(score(model, batch)).mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.0).step()
        model.zero_grad()

    arms = {name: (lambda name=name: step(name)) for name in engines}
    report("a step of 4 prompts x 4 answers: rollout, stock's recompute, update", medians(arms, args.repeats))


def report(what: str, seconds: dict[str, float]) -> None:
    exact, stock = seconds["exact"], seconds["stock"]
    print(f"{what}: {exact / stock:.2f}x the time ({exact:.2f} s against {stock:.2f} s)")


def main() -> None:
    parts = {"equality": bench_equality, "training": bench_training, "rollout": bench_rollout, "step": bench_step}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--longest", type=int, default=64, help="of the prompts, and of the answers")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"{args.model} in {args.dtype} on {describe(device)}")
    stock = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype)).to(device)
    exact = exact_twin(stock)
    evidence = self_test(exact)
    engines = {"stock": Scheduler(stock), "exact": Scheduler(exact)}
    if device == "cuda":
        print(f"CUDA graphs: {enable_graphs(engines['exact'], evidence)}")
    for part in args.parts:
        parts[part](engines, args)


if __name__ == "__main__":
    main()
