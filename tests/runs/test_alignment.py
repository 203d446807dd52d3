"""The alignment switches in real runs on the built-in engine."""

import re
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.training import ACTOR, ROLLOUT, captures, train
from tim_plugin.data.route_codec import decode_routes

pytestmark = pytest.mark.slow
# Truncation alone would give a k1 near 0.4 here, and a k3 near 0.08.
ALIGNED = ("+tim=moe", "++tim.sampling_replay=true", f"{ROLLOUT}.temperature=0.7", f"{ROLLOUT}.top_p=0.7")
CAPTURE = "++tim.capture.dir=captures"


def check(run, steps):
    assert list(run.steps) == steps
    for metrics in run.steps.values():
        assert abs(metrics["tim/k1"]) < 0.01 and metrics["tim/k3"] < 1e-3
        assert metrics["tim/ppo_k3"] < 1e-9  # the update replays what the recompute did
        assert metrics["tim/rerouted_ratio"] < 0.3
    # Sets apply to the reference policy too, or it would start far from the policy that it is a copy of.
    assert run.steps[1]["actor/kl_loss"] < 1e-3
    records = captures(run.folder / "captures")
    assert records
    for record in records:
        routes = decode_routes(record["routes"])
        assert routes.shape == (len(record["token_ids"]), 2, 2) and routes.element_size() == 1
        assert (routes[:-1] >= 0).all() and (routes[-1] == -1).all()


def test_v1_with_lora_until_the_routes_turn_corrupt(tmp_path, tiny_moe):
    run = train(
        tmp_path,
        tiny_moe,
        *ALIGNED,
        CAPTURE,
        "actor_rollout_ref.model.lora_rank=4",
        "actor_rollout_ref.model.target_modules=[q_proj,v_proj]",
        "actor_rollout_ref.model.use_fused_kernels=true",
        f"{ACTOR}.use_kl_loss=true",
        steps=3,
        env={"SPY_ZERO_ROUTES_AT": "2"},
        fails=True,
    )
    check(run, [1, 2])
    assert re.search(r"Trajectory \S+ cannot be trained on: .*'single_turn_agent' are all zero", run.log)


def test_the_older_trainer_from_compose_packed_with_a_reference_model(tmp_path, tiny_moe):
    run = train(
        tmp_path,
        tiny_moe,
        *ALIGNED,
        CAPTURE,
        "trainer.use_v1=false",
        f"{ROLLOUT}.quantization=int4_group",  # unmatched, a k3 above 0.01
        *(f"++tim.{switch}=true" for switch in ("match_quantization", "fp32_router", "score_centering")),
        "actor_rollout_ref.model.use_remove_padding=true",
        "actor_rollout_ref.model.enable_gradient_checkpointing=true",
        f"{ACTOR}.use_dynamic_bsz=true",
        f"{ACTOR}.ppo_max_token_len_per_gpu=140",
        f"{ACTOR}.use_kl_loss=true",
        main="tests.runs.composing_main",
    )
    check(run, [1, 2])
    assert run.metric("tim/score_centering/top_mass") == pytest.approx([1, 1])
    assert max(run.metric("tim/score_centering/norm")) < 0.02


@pytest.mark.sweep
@pytest.mark.parametrize("v1", [True, False])
def test_256_experts_take_one_byte_each_in_verls_batch(tmp_path, tiny_moe, v1):
    model = shutil.copytree(tiny_moe, tmp_path / "wide")
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(model, num_local_experts=256, moe_intermediate_size=8)
    AutoModelForCausalLM.from_config(config).save_pretrained(model)
    run = train(tmp_path, model, "+tim=moe", CAPTURE, f"trainer.use_v1={v1}", env={"SPY_ROUTES": "1"})
    for update in run.updates:
        routes = update["rows"][0]["routes"]
        assert routes.dtype == torch.uint8 and (routes[(routes != 255).any(-1)] > 127).any()
    assert len(run.updates) == 2 and max(run.metric("tim/k3")) < 1e-3
    assert max(run.metric("tim/rerouted_ratio")) < 0.3
