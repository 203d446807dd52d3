"""The engine against the trainer, bit for bit, and the same comparison failing on stock kernels."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.exact.models import FAMILIES, model_of, requests_for, roll, rollout_log_probs, trainer_log_probs
from tim_plugin import generate, make_exact, score, use_fp32_lm_head

DTYPES = [torch.bfloat16, torch.float32]
# How the engine runs, and how the trainer lays its batch out.
CASES = {
    "batched": ({}, "left-padded"),
    "small batches": ({"max_batch": 5}, 1),
    "chunked": ({"max_step_tokens": 29}, "packed"),
    "preempted": ({"cache_tokens": 192}, 7),
    "pipelined": ({"stages": ["cpu"] * 3, "max_step_tokens": 100}, "packed"),
}


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, threads that wait for each other make small steps tens of times as slow."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def compare(model, case, requests):
    """The trajectories, and whether the trainer gives their very log-probs."""
    options, layout = CASES[case]
    trajectories, scheduler = roll(model, requests, **options)
    assert bool(scheduler.preemptions) == (case == "preempted")
    return trajectories, torch.equal(rollout_log_probs(trajectories), trainer_log_probs(model, trajectories, layout))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_way_of_running_gives_the_same_bits(family, dtype):
    model = model_of(family, dtype)
    results = {case: compare(model, case, requests_for(12, 12, seed=3)) for case in CASES}
    assert {case: equal for case, (_, equal) in results.items()} == dict.fromkeys(CASES, True)
    assert all(trajectories == results["batched"][0] for trajectories, _ in results.values())
    assert not compare(model_of(family, dtype, exact=False), "chunked", requests_for(12, 12, seed=3))[1]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt2"])
def test_thread_counts_change_no_bit(family, dtype):
    model = model_of(family, dtype)
    trajectories, _ = roll(model, requests_for(30, 2))
    torch.set_num_threads(2)
    assert roll(model, requests_for(30, 2))[0] == trajectories
    torch.set_num_threads(3)
    assert torch.equal(rollout_log_probs(trajectories), trainer_log_probs(model, trajectories, "packed"))


@pytest.mark.sweep
def test_a_hundred_thousand_tokens():
    sampled = 0
    for seed, (family, dtype) in enumerate((family, dtype) for family in FAMILIES for dtype in DTYPES):
        model = model_of(family, dtype)
        for case, count in (("batched", 78), ("chunked", 6)):
            trajectories, equal = compare(model, case, requests_for(count, 120, seed))
            assert equal, (family, dtype, case)
            sampled += sum(sum(each.mask) for each in trajectories)
    assert sampled >= 100_000


@pytest.mark.slow
def test_on_a_processor_with_only_avx2():
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "same_bits and (qwen3_moe or gpt2 or granite)"]
    limits = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("the other tests already run without AVX-512")
    result = subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | limits, capture_output=True)
    assert b"6 passed" in result.stdout, result.stdout.decode()


@pytest.mark.slow
def test_pretrained_distilgpt2():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.bfloat16)
    assert not compare(model, "chunked", requests_for(3, 8, longest=30))[1]
    make_exact(model)
    assert compare(model, "chunked", requests_for(9, 24))[1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_with_a_temperature_truncation_routes_and_the_float32_head(dtype):
    model = model_of("qwen3_moe", dtype)
    use_fp32_lm_head(model)
    assert model(torch.tensor([[5]])).logits.dtype == torch.float32
    trajectories = generate(model, [[5, 6, 7] * 9, [8]], 12, 0.7, 0.9, 50, routing_replay=True, sampling_replay=True)
    with torch.autocast("cpu"):
        scores = score(model, trajectories, 0.7)
    assert torch.equal(torch.cat(scores), rollout_log_probs(trajectories))
