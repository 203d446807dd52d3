"""`main_ppo +tim=auto` where veRL syncs an adapter, which the engine serves beside the base weights."""

import pytest

from tests.engines import tiny_moe
from tests.engines.stacks import SGLANG, VLLM
from tests.engines.test_main_ppo import SETTINGS, SMALL_K3, STEPS, k3
from tests.training import ACTOR, ROLLOUT, train

pytestmark = [pytest.mark.slow, pytest.mark.sweep]

LORA = {
    "actor_rollout_ref.model.lora_rank": 8,
    "actor_rollout_ref.model.target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
    f"{ACTOR}.optim.lr": 1e-2,  # so that a missing adapter would show
}
# The engines' CPU kernels take an adapter only in these forms.
ENGINES = {
    "vllm": (VLLM, {f"+{ROLLOUT}.engine_kwargs.vllm.lora_target_modules": ["qkv_proj", "o_proj"]}),
    "sglang": (SGLANG, {f"+{ROLLOUT}.engine_kwargs.sglang.lora_backend": "torch_native"}),
}


@pytest.mark.parametrize("engine", ENGINES)
def test_both_sides_follow_the_adapter(engine, tmp_path):
    stack, options = ENGINES[engine]
    tiny_moe.write_model(model := tmp_path / "saved")
    settings = SETTINGS | LORA | options
    run = train(
        tmp_path, model, "+tim=auto", settings=settings, prompts=8 * STEPS, stacks=[stack], watchers=["wrong_routes"]
    )

    assert k3(run, 1, "rollout_log_probs") < SMALL_K3
    assert k3(run, 2, "rollout_log_probs", "old_log_probs") < SMALL_K3
    assert k3(run, 2, "rollout_log_probs") > 10 * SMALL_K3, "the base model would pass"
    rerouted, faithful = run.metric("tim/rerouted_ratio")
    assert faithful < 0.3 and rerouted > 0.5  # step 1 was handed wrong routes
    assert run.metric("tim/guard/anomalies") == [1, 0]
    assert "A weight sync did not land" not in run.log and "cannot check weight syncs" not in run.log
    assert min(run.metric("tim/guard/sync_verified_ratio")) > 0.8
