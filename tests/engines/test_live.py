"""The live diagnosis in real runs. In CI, test_main_ppo.py and runs/test_guard.py ask for one too."""

import json

import pytest
import torch

from tests.engines.stacks import SGLANG, TWO_CORES, VLLM
from tests.engines.tiny_moe import write_model
from tests.engines.trainer_stacks import MEGATRON
from tests.training import ACTOR, REPEATABLE, ROLLOUT, SMALL, diagnoses, main_ppo, train
from tim_plugin.cli import demo, demo_task, main

pytestmark = [pytest.mark.slow, pytest.mark.sweep]
TWO_RANKS = ("trainer.n_gpus_per_node=2", f"{ACTOR}.ppo_micro_batch_size_per_gpu=2")
LAYOUTS = {
    "vllm, Megatron, PP": ((VLLM, MEGATRON), *TWO_RANKS, f"{ACTOR}.megatron.pipeline_model_parallel_size=2"),
    "sglang, Megatron, TP": (
        (SGLANG, MEGATRON),
        *TWO_RANKS,
        f"{ACTOR}.megatron.tensor_model_parallel_size=2",
        f"{ACTOR}.megatron.expert_tensor_parallel_size=1",
        f"{ACTOR}.megatron.expert_model_parallel_size=2",
    ),
    "sglang on two ranks, FSDP": ((SGLANG, TWO_CORES), *TWO_RANKS, f"{ROLLOUT}.tensor_model_parallel_size=2"),
    "sglang, FSDP, colocated async": ((SGLANG,), "trainer.v1.trainer_mode=colocate_async"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_module_is_found_across_ranks_and_only_at_its_step(tmp_path, layout):
    stacks, *overrides = LAYOUTS[layout]
    write_model(model := tmp_path / "saved")
    options = {"stacks": stacks, "watchers": ["passing_faults"], "env": {"FAULTS": "none doubled_mlp"}}
    train(tmp_path, model, "+tim=auto", "++tim.diagnose.steps=[1,2]", *overrides, **options)
    healthy, faulty = diagnoses(tmp_path / "checkpoints")
    assert not healthy["findings"] and healthy["location"]["module"] is None and healthy["split"]
    assert [each for each in healthy["untested"] if "in decode" not in each] == []
    assert faulty["location"]["module"].endswith("layers.1.mlp") and "layers.1.mlp" in faulty["findings"][0]["evidence"]


def test_sequence_parallelism_without_flash_attention_is_found(tmp_path):
    """veRL exchanges the ranks' tokens only around FlashAttention, so under SDPA each attends to its own half."""
    write_model(model := tmp_path / "saved")
    ulysses = f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size=2", "actor_rollout_ref.model.use_remove_padding=true"
    train(tmp_path, model, "+tim=auto", "++tim.diagnose.steps=1", *TWO_RANKS, *ulysses, stacks=[VLLM], steps=1)
    [found] = diagnoses(tmp_path / "checkpoints")
    assert (found["findings"][0]["cause"], found["findings"][0]["side"]) == ("packing_leak", "trainer")
    assert found["location"]["module"] == "model.layers.0.self_attn" and found["location"]["position"] > 0


def test_a_pretrained_model_with_a_fault_on_each_side(tmp_path, capsys):
    demo_task.write_pretrained("HuggingFaceTB/SmolLM2-135M", tmp_path / "model")
    demo_task.write_dataset(tmp_path / "data.parquet", 64, filler=8)
    settings = (
        demo.verl_settings(tmp_path, 3, pretrained=True) | SMALL | {f"{ROLLOUT}.n": 8, "data.max_response_length": 12}
    )
    run = main_ppo(
        tmp_path,
        settings,
        "+tim=dense",
        "++tim.capture.dir=captures",
        "++tim.diagnose.steps=[1,2,3]",
        f"{ACTOR}.optim.lr=1e-12",  # a float32 trainer's first update would be a mismatch of its own
        f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes=128",
        f"++{ROLLOUT}.engine_kwargs.vllm.kv_cache_memory_bytes={256 << 20}",
        stacks=[VLLM],
        watchers=["passing_faults"],
        env={"FAULTS": "default_theta none dropout"},
    )
    assert not list(tmp_path.glob("checkpoints/global_step_*"))
    found = diagnoses(tmp_path / "captures")
    assert [each["step"] for each in found] == [1, 2, 3] and not found[1]["findings"]
    for step, cause, side, words in (
        (1, "model_setting", "engine", "rope_theta is 10000"),
        (3, "dropout", "trainer", ""),
    ):
        [line] = [line for line in run.log.splitlines() if f"Step {step}: live diagnosis" in line]
        assert f"Cause: {cause}, in the {side}." in line
        capsys.readouterr()
        assert main(["doctor", str(tmp_path / "captures"), "--step", str(step), "--json"]) == 1
        first = json.loads(capsys.readouterr().out)["findings"][0]
        assert (first["cause"], first["side"]) == (cause, side)
        assert f"at step {step}" in first["evidence"] and words in first["evidence"]
    assert found[0]["location"]["module"] == "model.layers.0.self_attn"


def test_a_diagnosed_run_trains_to_the_same_weights(tmp_path, tiny_moe):
    runs, options = [], {"watchers": ["spy", "passing_faults"], "env": {"FAULTS": "none none"}}
    for steps in ("[]", "[1,2]"):
        (folder := tmp_path / f"run{len(runs)}").mkdir()
        dropout = "++actor_rollout_ref.model.override_config.attention_dropout=0.2"
        runs.append(
            train(folder, tiny_moe, "+tim=moe", f"++tim.diagnose.steps={steps}", dropout, *REPEATABLE, **options)
        )
    assert len(diagnoses(runs[1].folder / "checkpoints")) == 2
    torch.testing.assert_close(*(run.updates[-1]["after"] for run in runs), rtol=0, atol=0)
    assert runs[0].metric("tim/rerouted_ratio") == runs[1].metric("tim/rerouted_ratio")
