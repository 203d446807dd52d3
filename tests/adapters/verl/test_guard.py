import pytest
import torch
from verl import DataProto
from verl.checkpoint_engine import CheckpointEngineManager
from verl.trainer.ppo import rollout_corr_helper

from tests.adapters.verl.configs import composed
from tim_adapters.verl.launch import prepare
from tim_adapters.verl.settings import guard as guard_settings
from tim_adapters.verl.trainer.guard import Guard
from tim_plugin import TimError
from tim_plugin.run import Run

ROLLOUT = "actor_rollout_ref.rollout"


@pytest.fixture
def guarded(monkeypatch, tmp_path):
    """Builds a guard, and takes its patches off veRL afterwards."""
    for owner, name in (
        (CheckpointEngineManager, "update_weights"),
        (rollout_corr_helper, "compute_rollout_correction_and_rejection_mask"),
    ):
        monkeypatch.setattr(owner, name, getattr(owner, name))

    def guarded(*overrides):
        config = composed("+tim=monitor", *overrides)
        return Guard(config, Run(prepare(config), "tokens", {}, str(tmp_path)))

    return guarded


def test_verls_own_filter_raises_the_alarm_when_it_discards_most_rows(guarded):
    guard, rollout = guarded(f"{ROLLOUT}.name=vllm", "++tim.guard=stop"), torch.full((20, 4), -2.0)

    def filter_rows(count):
        old = rollout + (torch.arange(20) < count)[:, None]
        tensors = {"old_log_probs": old, "rollout_log_probs": rollout, "response_mask": torch.ones(20, 4)}
        settings = {"rollout_rs": "seq_mean_k3", "rollout_rs_threshold": 0.01}
        rollout_corr_helper.compute_rollout_correction_and_add_to_batch(DataProto.from_dict(tensors), settings)
        guard.check_filter()

    filter_rows(5)
    with pytest.raises(TimError, match=r"rollout_rs discards 65% of the batch's rows"):
        filter_rows(13)


def test_syncs_that_cannot_be_checked_are_announced_or_refused(guarded):
    delta = (f"{ROLLOUT}.name=sglang", f"{ROLLOUT}.checkpoint_engine.backend=delta_sharded")
    assert "but not weight syncs: checkpoint_engine.backend=delta_sharded" in guarded(*delta).summary()
    with pytest.raises(TimError, match="stop has to check each weight sync"):
        guarded(*delta, "++tim.guard=stop")


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_engines_are_left_alone_with_no_guard(engine):
    for mode, expected in (("warn", True), ("none", False)):
        config = composed("+tim=monitor", f"{ROLLOUT}.name={engine}", f"++tim.guard={mode}")
        prepare(config)
        assert ("vllm_worker" in str(config) or "TIM_SGLANG" in str(config)) == expected


def test_what_is_configured_is_passed_on_as_fact():
    fp8_cache = (f"{ROLLOUT}.name=vllm", f"+{ROLLOUT}.engine_kwargs.vllm.kv_cache_dtype=fp8")
    assert guard_settings.facts(composed(*fp8_cache)) == {"max_lag": 0, "quantization": "fp8 KV cache"}
    lagging = composed(f"{ROLLOUT}.name=vllm", "trainer.v1.trainer_mode=colocate_async")
    assert guard_settings.facts(lagging) == {"max_lag": None, "quantization": None}
