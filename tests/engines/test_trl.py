"""TRL's `GRPOTrainer` on one rank, on two, and over the vLLM that it starts."""

import json
import shutil
import sys

import pytest
import torch

from tests.adapters.trl.expected import check_step
from tests.engines import tiny_moe as models
from tests.engines.stacks import ENGINES, TRL, TRL_1_20
from tests.launcher import ROOT, environment, launch
from tests.training import captures

pytestmark = pytest.mark.slow


def run(folder, ranks, *stacks, **request):
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    command = [*torchrun, "-m", "tests.adapters.trl.grpo", json.dumps(request | {"ranks": ranks})]
    launch(command, folder, environment(folder, TRL, *stacks))
    return torch.load(folder / "output.pt")


@pytest.mark.parametrize("older", [(), pytest.param((TRL_1_20,), marks=pytest.mark.sweep)], ids=["trl", "trl-1.20.0"])
def test_on_one_rank(tmp_path, older):
    command = [sys.executable, "-m", "pytest", "-q", ROOT / "tests" / "adapters" / "trl"]
    assert " passed" in launch(command, tmp_path, environment(tmp_path, *older, TRL))


def test_two_ranks_judge_the_whole_batch(tmp_path, tiny_moe):
    shutil.copytree(tiny_moe, tmp_path / "model")
    corrections = {"tis": {}, "m2po": {"threshold": 0.02}}
    tim = {"corrections": corrections, "denominator": "kept", "capture": {"dir": "captures"}}
    after, history = run(tmp_path, 2, tim=tim)
    assert check_step(tmp_path, tiny_moe, after, history[0], corrections, kept=True)["tim/dropped_token_ratio"] > 0
    assert len(captures(tmp_path / "captures")) == 16


@pytest.mark.parametrize("vllm", ["vllm", pytest.param("vllm-0.36.0", marks=pytest.mark.sweep)], ids="trl-{}".format)
def test_the_dense_recipe_over_vllm(tmp_path, vllm):
    models.write_model(tmp_path / "model", logit_offset=192)
    options = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 64, "bf16": True, "max_steps": 2}
    stock, dense = (run(tmp_path, 1, ENGINES[vllm], tim=recipe, **options)[1][:2] for recipe in ("tis", "dense"))
    assert [logged["tim/passthrough_checked_ratio"] for logged in dense] == [1, 1]
    # The second step is after a weight sync. TRL replays no routes, and one flipped expert gives a k3 of 1e-4.
    assert max(logged["tim/k3"] for logged in dense) < min(logged["tim/k3"] for logged in stock) / 5
