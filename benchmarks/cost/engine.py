"""How the built-in engine's decoding and exact mode's backward pass grow, counted on small models."""

from collections.abc import Sequence
from dataclasses import replace
from unittest import mock

import torch

from benchmarks.cost.workload import Growth
from benchmarks.gpu.models import build
from benchmarks.gpu.shapes import SIZES
from benchmarks.traffic import Traffic, count
from tim_plugin import make_exact
from tim_plugin.engine.sampler import Sampling
from tim_plugin.engine.scheduler import Request, Scheduler
from tim_plugin.exact.backends import cpu
from tim_plugin.hf.precision import has_native_bf16

_SHORT_ROWS, _SHORT, _LONG = 63, 40, 400


def decoding(lengths: Sequence[int]) -> Traffic:
    """One step on stock kernels, in which sequences of these lengths each get a token."""
    model = build(SIZES["cpu"].dense, "cpu").float().eval()
    model.config.max_position_embeddings = max(lengths) + 3
    scheduler = Scheduler(model, max_step_tokens=sum(lengths), share_prefixes=False)
    for seed, length in enumerate(lengths):
        scheduler.add(Request([1] * length, 3, Sampling(), seed))
    scheduler.step()
    return count(scheduler.step)


def exact_backward(experts: int, lengths: Sequence[int]) -> Traffic:
    """Of a packed batch. `calls` also has those of the backend, each of which is one or two launches on a GPU."""
    model = build(replace(SIZES["cpu"].moe, experts=experts), "cpu")
    make_exact(model)
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    ids = torch.randint(model.config.vocab_size, positions.shape)
    loss = model(ids, position_ids=positions, use_cache=False).logits.sum()
    has_native_bf16()  # asked once in a process, by a call that would be counted
    with mock.patch.object(cpu, "_call", wraps=cpu._call) as kernels:
        traffic = count(loss.backward)
    traffic.calls.update(f"exact {call.args[0]}" for call in kernels.call_args_list)
    return traffic


def growth() -> list[Growth]:
    short = [_SHORT] * _SHORT_ROWS
    moved = [decoding([longest, *short]).moved / 1e6 for longest in (_LONG, 10 * _LONG)]
    by_experts = [exact_backward(experts, [70, 90]).calls.total() for experts in (16, 160)]
    by_lengths = [exact_backward(16, range(70, 70 + rows)).calls.total() for rows in (4, 40)]
    return [
        Growth("built-in engine, a stock decoding step", f"tokens in 1 row of {_SHORT_ROWS + 1}", "MB moved", *moved),
        Growth("exact backward pass", "experts", "calls", *by_experts),
        Growth("exact backward pass", "distinct lengths", "calls", *by_lengths),
    ]
