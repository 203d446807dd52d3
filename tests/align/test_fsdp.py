"""Replay and the float32 head under FSDP2, wrapped as veRL wraps a model."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tests.align.models import assert_identical, gradients, loss_of, random_routes, tiny, token_ids
from tim_plugin import replay_routes, use_fp32_lm_head
from tim_plugin.align.head_check import watch_lm_head
from tim_plugin.hf.routers import route_layout


def check(rank, ranks, store, tied):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    try:
        model = tiny(mlp_only_layers=[1], tie_word_embeddings=tied).train()
        engine = copy.deepcopy(model)
        for parameter in engine.parameters():
            parameter.data = parameter.data.bfloat16()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for module in [*model.model.layers, *([] if tied else [model.model.embed_tokens, model.lm_head]), model]:
            fully_shard(module, mesh=init_device_mesh("cpu", (ranks,)), mp_policy=policy)
        ids, routes = token_ids(seed=rank), random_routes(route_layout(model), seed=rank)
        results = []
        for each in (model, engine):
            use_fp32_lm_head(each)
            with replay_routes(each, routes) as replay, watch_lm_head(each) as watch, torch.autocast("cpu"):
                logits, loss = loss_of(each, ids)
            loss.backward()
            assert watch.float32
            results.append((logits, replay.counts))
        assert_identical(*results)
        expected = {name: grad.float() / ranks for name, grad in gradients(engine).items()}
        for grad in expected.values():
            dist.all_reduce(grad)
        torch.testing.assert_close({name: grad.full_tensor() for name, grad in gradients(model).items()}, expected)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("tied", [False, True])
def test_one_rank_equals_an_unsharded_bf16_copy(tmp_path, tied):
    check(0, 1, tmp_path / "store", tied)


@pytest.mark.slow
def test_two_ranks_with_different_routes(tmp_path):
    # Each rank is a pytest process of its own, so that it imports the tests as this one does.
    command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::test_as_one_of_two_ranks"]
    environment = {**os.environ, "TIM_TEST_STORE": str(tmp_path / "store")}
    root = Path(__file__).parents[2]
    ranks = [subprocess.Popen(command, cwd=root, env={**environment, "RANK": str(rank)}) for rank in range(2)]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if "TIM_TEST_STORE" in os.environ:

    def test_as_one_of_two_ranks():
        check(int(os.environ["RANK"]), 2, os.environ["TIM_TEST_STORE"], tied=False)
