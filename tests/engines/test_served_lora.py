"""`main_ppo +tim=auto` where veRL syncs an adapter, which the engine serves beside the base weights."""

import pytest

from tests.engines import tiny_moe
from tests.engines.stacks import ENGINES
from tests.engines.test_main_ppo import SETTINGS, SMALL_K3, STEPS, k3
from tests.training import ACTOR, ROLLOUT, train

pytestmark = [pytest.mark.slow, pytest.mark.sweep]

LORA = {
    "actor_rollout_ref.model.lora_rank": 8,
    "actor_rollout_ref.model.target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
    f"{ACTOR}.optim.lr": 1e-2,  # so that a missing adapter would show
}
# The engines' CPU kernels take an adapter only in these forms. veRL 0.9.1 cannot hand one to SGLang 0.5.14.
OPTIONS = {
    "vllm": {f"+{ROLLOUT}.engine_kwargs.vllm.lora_target_modules": ["qkv_proj", "o_proj"]},
    "sglang-0.5.19": {f"+{ROLLOUT}.engine_kwargs.sglang.lora_backend": "torch_native"},
}


def served(engine, folder, load_format, **options):
    tiny_moe.write_model(model := folder / "saved")
    options |= {"settings": SETTINGS | LORA | OPTIONS[engine], "prompts": 8 * STEPS, "stacks": [ENGINES[engine]]}
    return train(folder, model, "+tim=auto", f"{ROLLOUT}.load_format={load_format}", **options)


@pytest.mark.parametrize("engine", OPTIONS)
def test_both_sides_follow_the_adapter(engine, tmp_path):
    run = served(engine, tmp_path, "safetensors", watchers=["wrong_routes"])  # as veRL's guide to LoRA has it

    assert k3(run, 1, "rollout_log_probs") < SMALL_K3
    assert k3(run, 2, "rollout_log_probs", "old_log_probs") < SMALL_K3
    assert k3(run, 2, "rollout_log_probs") > 10 * SMALL_K3, "the base model would pass"
    rerouted, faithful = run.metric("tim/rerouted_ratio")
    assert faithful < 0.3 and rerouted > 0.5  # step 1 was handed wrong routes
    assert run.metric("tim/guard/anomalies") == [1, 0]
    assert "A weight sync did not land" not in run.log and "cannot check weight syncs" not in run.log
    assert all(0 < share < 0.2 for share in run.metric("tim/guard/sync_verified_ratio"))  # the base is never sent


def test_the_guard_finds_the_experts_that_vllm_skips_when_verl_sends_it_the_base(tmp_path):
    """Beside an adapter, vLLM 0.24 expects `base_layer` in each expert's name, and passes over one without it."""
    run = served("vllm", tmp_path, "dummy")
    assert "version 0, engine 0 holds values that differ from those sent in model.layers.0.mlp.experts.0." in run.log
    assert run.metric("tim/k3")[0] > SMALL_K3
