"""Times each public function on a usual input and on ten times that, in CPU seconds on one thread.

python -m benchmarks.functions
"""

import copy
import functools
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from tabulate import tabulate

import tim_plugin as tim
from benchmarks.hardware import describe
from tests.fixtures.models import build
from tests.fixtures.shapes import Shape

_SHAPE = Shape(8192, 256, intermediate=128, layers=2, heads=4, kv_heads=2, head_width=64, experts=8, top_k=2)
_TIS = tim.TimConfig.model_validate({"corrections": {"tis": {}}})


class Size(NamedTuple):
    rows: int = 8
    tokens: int = 32
    layers: int = _SHAPE.layers


def calls(size: Size) -> dict[str, Callable[[], object]]:
    torch.manual_seed(0)
    model = build(replace(_SHAPE, layers=size.layers), "cpu").float()
    twin = copy.deepcopy(model)
    exact = copy.deepcopy(model)
    tim.make_exact(exact)
    prompts = torch.randint(_SHAPE.vocabulary, (size.rows, size.tokens)).tolist()
    generate = functools.partial(tim.generate, model, prompts, size.tokens)
    rollouts = generate(routing_replay=True)
    advantages = torch.randn(size.rows).tolist()
    log_probs = -torch.rand(2, 64 * size.rows, 128 * size.tokens)
    batch = {"rollout_log_probs": log_probs[0], "old_log_probs": log_probs[1], "mask": torch.ones_like(log_probs[0])}
    sent = tim.fingerprint(model)

    def convert() -> None:
        converted = copy.deepcopy(twin)
        tim.make_exact(converted)
        tim.use_fp32_lm_head(converted)

    def read_weights() -> None:
        tim.fingerprint(model)
        tim.record_start(twin)

    return {
        "correct, on 64 times the rows of 128 times the tokens": lambda: tim.correct(_TIS, **batch),
        "generate": generate,
        "generate, recording routes and sets": lambda: generate(top_k=50, routing_replay=True, sampling_replay=True),
        "generate, exact": lambda: tim.generate(exact, prompts, size.tokens),
        "score, replaying routes": lambda: tim.score(model, rollouts),
        "make_exact and use_fp32_lm_head": convert,
        "self_test": lambda: tim.self_test(exact),
        "locate": lambda: tim.locate(model, twin, rollouts),
        "rank_corrections": lambda: tim.rank_corrections(model, rollouts, advantages, {"tis": _TIS}),
        "fingerprint and record_start": read_weights,
        "SyncCheck": lambda: tim.SyncCheck()(sent, sent),
    }


def _cpu_seconds(call: Callable[[], object]) -> float:
    started = time.process_time()
    call()
    return time.process_time() - started


def main() -> None:
    torch.set_num_threads(1)
    usual = {name: min(_cpu_seconds(call) for _ in range(3)) for name, call in calls(Size()).items()}
    rows: dict[str, list[object]] = {name: [name, seconds] for name, seconds in usual.items()}
    for field, value in Size()._asdict().items():
        for name, call in calls(Size(**{field: 10 * value})).items():
            rows[name].append(_cpu_seconds(call) / usual[name])
    print(f"{describe()}. A small MoE, {Size()}")
    headers = ["", "seconds", *(f"ratio for ten times the {field}" for field in Size._fields)]
    print(tabulate(rows.values(), headers, floatfmt=("", ".3f", ".1f", ".1f", ".1f")))


if __name__ == "__main__":
    main()
