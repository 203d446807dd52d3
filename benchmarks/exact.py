"""Exact mode beside stock transformers on a pretrained model, as ratios of interleaved runs."""

import argparse
import copy
import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.hardware import describe
from tim_plugin import Trajectory, make_exact, score, self_test
from tim_plugin.engine.offline import teacher_force
from tim_plugin.engine.sampler import Sampling
from tim_plugin.engine.scheduler import Request, Scheduler
from tim_plugin.engine.selftest import enable_graphs

Work = list[tuple[list[int], int]]
_MICRO_BATCH = 8


def workload(prompts: int, longest: int, samples: int = 1, ragged: bool = True) -> Work:
    """Prompts of 8 to `longest` tokens, each with the number of tokens to sample: 8 to `longest`, or half of that."""
    rng, work = random.Random(0), []
    for _ in range(prompts):
        prompt = [rng.randrange(100, 20_000) for _ in range(rng.randint(8, longest))]
        lengths = [rng.randint(8, longest) for _ in range(samples)]
        work += [(prompt, length if ragged else longest // 2) for length in lengths]
    return work


def medians(arms: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in arms}
    for repeat in range(repeats):
        for name in list(arms)[:: -1 if repeat % 2 else 1]:  # so that drift cancels
            start = time.perf_counter()
            arms[name]()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in seconds.items()}


def roll(scheduler: Scheduler, work: Work) -> list[Trajectory]:
    requests = [Request(prompt, length, Sampling(), seed) for seed, (prompt, length) in enumerate(work)]
    scheduler.run(requests)
    return [request.trajectory() for request in requests]


def transformers_generate(model: Any, work: Work) -> None:
    """One left-padded batch, which runs until its longest answer ends."""
    pad = torch.nn.utils.rnn.pad_sequence
    ids = pad([torch.tensor(prompt) for prompt, _ in work], True, padding_side="left").to(model.device)
    tokens = max(length for _, length in work)
    options = {"do_sample": True, "top_k": 0, "eos_token_id": None, "pad_token_id": 0, "max_new_tokens": tokens}
    assert model.generate(ids, attention_mask=ids > 0, **options).shape[1] == ids.shape[1] + tokens


def micro_batches(trajectories: list[Trajectory]) -> list[list[Trajectory]]:
    return [trajectories[first : first + _MICRO_BATCH] for first in range(0, len(trajectories), _MICRO_BATCH)]


@torch.no_grad()
def recompute(model: Any, trajectories: list[Trajectory]) -> Tensor:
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

    def step(model: Any) -> None:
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
        arms: dict[str, Any] = {"transformers": lambda work=work: transformers_generate(engines["stock"].model, work)}
        arms |= {name: (lambda engine=engine, work=work: roll(engine, work)) for name, engine in engines.items()}
        seconds, tokens = medians(arms, args.repeats), sum(length for _, length in work)
        rates = ", ".join(f"{name} {tokens / value:.0f}" for name, value in seconds.items())
        answers = "mixed answers" if ragged else "answers of one length"
        print(
            f"rollout of 32 mixed prompts, {answers}: {seconds['transformers'] / seconds['exact']:.2f}x the throughput"
        )
        print(f"  tokens a second: {rates}")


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
    # The same weights in memory, so that neither arm pays for paging them in.
    exact = copy.deepcopy(stock, {id(parameter): parameter for parameter in stock.parameters()})
    make_exact(exact)
    evidence = self_test(exact)  # this and the next line also warm both up
    teacher_force(stock, evidence.trajectories)
    engines = {"stock": Scheduler(stock), "exact": Scheduler(exact)}
    if device == "cuda":
        print(f"CUDA graphs: {enable_graphs(engines['exact'], evidence)}")
    for part in args.parts:
        parts[part](engines, args)


if __name__ == "__main__":
    main()
