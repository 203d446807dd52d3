"""The sync check inside whole engines: what it records at their start, and their data-parallel ranks."""

import re
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.engines import tiny_moe
from tests.engines.stacks import GPU_LIKE_SGLANG, GPU_LIKE_VLLM, SGLANG, TWO_CORES, VLLM
from tests.launcher import environment, launch
from tests.training import ROLLOUT, train
from tim_plugin import SyncCheck, fingerprint
from tim_plugin.guard.weights.faults import Reason
from tim_plugin.guard.weights.fingerprints import Fingerprint

pytestmark = [pytest.mark.slow, pytest.mark.sweep]


@pytest.mark.parametrize("stack", [GPU_LIKE_VLLM, GPU_LIKE_SGLANG], ids=["vllm", "sglang"])
def test_a_spoilt_table_and_a_moved_weight_are_named_at_the_first_sync(tmp_path, stack):
    tiny_moe.write_model(tmp_path / "saved")
    options = {"stacks": [stack], "watchers": (), "env": {"TIM_TEST_ENGINE_FAULTS": "1"}}
    run = train(tmp_path, tmp_path / "saved", "+tim=monitor", steps=1, **options)
    first = next(line for line in run.log.splitlines() if "sync of version 0" in line)
    named = set(re.findall(r"model\.layers\.\S+", first))
    assert named == {"model.layers.0.self_attn.o_proj.weight", "model.layers.0.self_attn.rotary_emb.cos_sin_cache"}
    assert run.metric("tim/guard/errors") == [0]


def test_each_data_parallel_rank_of_vllm_is_read(tmp_path):
    tiny_moe.write_model(tmp_path / "model")
    command = [sys.executable, "-m", "tests.engines.programs.vllm_data_parallel"]
    launch(command, tmp_path, environment(tmp_path, VLLM))
    sent = fingerprint(load_file(tmp_path / "model" / "model.safetensors"))
    stock, ours = ([*map(Fingerprint.from_text, ranks)] for ranks in torch.load(tmp_path / "output.pt"))
    assert len(ours) == 2
    assert SyncCheck()(sent, ours).verified == 1
    assert {tensor.reason for tensor in SyncCheck()(sent, stock).unchecked} == {Reason.UNREAD}


def test_under_data_parallel_attention_each_rank_of_sglang_is_read_once(tmp_path):
    tiny_moe.write_model(tmp_path / "saved")
    attention = (f"{ROLLOUT}.data_parallel_size=2", f"+{ROLLOUT}.engine_kwargs.sglang.enable_dp_attention=true")
    options = {"stacks": [SGLANG, TWO_CORES], "watchers": ["read_ranks"], "env": {"TIM_TEST_DP_ATTENTION": "1"}}
    run = train(tmp_path, tmp_path / "saved", "+tim@tim=auto", "trainer.n_gpus_per_node=2", *attention, **options)
    assert set((tmp_path / "ranks.txt").read_text().split()) == {"2"}
    assert min(run.metric("tim/guard/sync_verified_ratio")) > 0
    assert run.metric("tim/guard/errors") == run.metric("tim/guard/anomalies") == [0, 0]
    assert max(run.metric("tim/rerouted_ratio")) < 0.1  # each group's routes have stayed with its own rows
    assert not any("/fallback/" in name for metrics in run.steps.values() for name in metrics)
