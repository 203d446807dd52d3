"""`main_ppo` on one GPU, with each engine and trainer that is installed, and nothing replaced."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tim_plugin.cli import demo, demo_task

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
ROLLOUT = "actor_rollout_ref.rollout"


@pytest.mark.parametrize("trainer", ["fsdp", "fsdp2", "megatron"])
@pytest.mark.parametrize("engine", ["tim", "vllm", "sglang"])
def test_the_two_sides_agree_at_every_step(tmp_path, engine, trainer):
    for metrics in train(tmp_path, "moe", engine, trainer):
        assert metrics["tim/k3"] < 2e-3 and metrics["tim/ppo_k3"] < 1e-4
        assert metrics["tim/rerouted_ratio"] < 0.3 and metrics["tim/passthrough_checked_ratio"] == 1


@pytest.mark.parametrize("trainer", ["fsdp", "fsdp2"])
@pytest.mark.parametrize("engine", ["tim", "vllm"])
def test_in_exact_mode_no_token_differs(tmp_path, engine, trainer):
    for metrics in train(tmp_path, "exact", engine, trainer):
        assert metrics["tim/differing_token_ratio"] == 0 and metrics["tim/recompute_skipped"] == 1


def test_auto_repairs_a_lost_sync(tmp_path):
    steps = train(
        tmp_path, "auto", "tim", "fsdp2", f"++{ROLLOUT}.engine_kwargs.tim.lose_sync=1", "++tim.diagnose.steps=[1,3]"
    )
    first_rows = [path.read_text().splitlines()[0] for path in tmp_path.glob("checkpoints/**/diagnosis-*.jsonl")]
    assert [json.loads(row)["diagnosis"]["findings"] for row in first_rows] == [[], []]
    assert sum(metrics["tim/guard/repairs"] for metrics in steps) == 1
    assert max(metrics["tim/k3"] for metrics in steps) < 2e-3


def write_model(folder):
    demo_task.write_tiny_moe(folder)
    config = AutoConfig.from_pretrained(folder)
    # Sizes that GPU kernels accept.
    config.update({"vocab_size": 128, "hidden_size": 512, "head_dim": 128, "moe_intermediate_size": 256})
    config.update({"num_experts": 8, "norm_topk_prob": True, "initializer_range": 0.04})
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def train(tmp_path, recipe, engine, trainer, *overrides):
    for package in {"verl", engine, trainer} - {"tim", "fsdp", "fsdp2"}:
        if not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")
    write_model(tmp_path / "model")
    demo_task.write_dataset(tmp_path / "data.parquet", 64)

    settings = demo.verl_settings(tmp_path, steps=3) | {
        "model_engine": "megatron" if trainer == "megatron" else "dp",
        "actor_rollout_ref.actor.strategy": trainer,
        "actor_rollout_ref.actor.optim.lr": 1e-4,
        "actor_rollout_ref.actor.entropy_coeff": 0.01,  # so that a step with no reward changes the weights too
        f"{ROLLOUT}.name": engine,
        f"{ROLLOUT}.tensor_model_parallel_size": 1,
        f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu": 32,
        f"{ROLLOUT}.temperature": 0.7,
        f"{ROLLOUT}.top_k": 4,
        f"{ROLLOUT}.agent.num_workers": 1,
        "data.dataloader_num_workers": 0,
        "reward.num_workers": 1,
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
        "trainer.n_gpus_per_node": 1,
        "++tim.sampling_replay": True,
        "++ray_kwargs.ray_init.address": "local",
    }
    if not importlib.util.find_spec("flash_attn"):
        settings["+actor_rollout_ref.model.override_config.attn_implementation"] = "sdpa"
    # As the CPU platform does: Ray's API server would ask the cloud metadata address where it runs.
    main = (
        "import runpy, ray._private.services as services;"
        "services.start_api_server = lambda *_, **__: ('', None);"
        "runpy.run_module('verl.trainer.main_ppo', run_name='__main__', alter_sys=True)"
    )
    offline = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "VLLM_NO_USAGE_STATS": "1", "RES_OPTIONS": "attempts:0"}
    offline |= dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP"), "127.0.0.1")
    environment = os.environ | offline | {"VERL_FILE_LOGGER_PATH": str(tmp_path / "metrics.jsonl")}
    command = [sys.executable, "-c", main, f"+tim={recipe}", *demo.as_overrides(settings), *overrides]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=1200)

    steps = [json.loads(line)["data"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert len(steps) == 3
    return steps
