"""`++tim.dry_run=true` prints the plan, and starts nothing."""

import sys
from unittest import mock

import pytest

from tests.adapters.verl.test_alignment_settings import configured
from tests.launcher import environment
from tests.launcher import launch as run_command
from tim_adapters.verl.launch import attach, launch
from tim_plugin import TimError
from tim_plugin.engine.sampler import Sampling
from tim_plugin.hf.loading import load_model
from tim_plugin.probe import probe


def sections_of(capsys):
    lines = [line.split(" | ", 2) for line in "".join(capsys.readouterr()).splitlines() if " | " in line]
    sections = {}
    for _, name, text in lines:
        sections.setdefault(name.strip(), []).append(text)
    return sections


@pytest.fixture
def dry_run(tiny_moe, capsys):
    def run(overrides):
        with pytest.raises(SystemExit) as exit:
            launch(configured(f"@model.path={tiny_moe} {overrides} ++tim.dry_run=true"), on_cpu=False)
        assert exit.value.code == 0
        return sections_of(capsys)

    return run


def test_auto_shows_its_choices_the_keys_the_loss_the_memory_and_the_files(dry_run):
    sizes = "@actor.use_dynamic_bsz=true @actor.ppo_max_token_len_per_gpu=10000000"
    plan = dry_run(f"+tim=auto {sizes} trainer.default_local_dir=/runs/one")
    choices = {text.split("|")[0].strip(): text.split("|")[1].strip() for text in plan["auto"]}
    assert (choices["routing_replay"], choices["match_quantization"]) == ("on", "OFF")
    assert "actor_rollout_ref.rollout.enable_rollout_routing_replay: False -> True" in plan["sets"]
    assert not [text for text in plan["sets"] if "temperature" in text.partition(":")[0] and "tim" not in text]
    assert any("a weight from tis(" in text for text in plan["loss"])
    head, routes = plan["memory"]
    assert "10,000,000 tokens x 11: 0.2 GB" in head
    assert "4 bytes a token" in routes
    assert "the run's record, to /runs/one/tim" in plan["writes"]


@pytest.mark.parametrize("top_p", [1.0, 0.8])
def test_the_probe_names_the_fixes_that_auto_turns_on(dry_run, tiny_moe, top_p):
    plan = dry_run(f"+tim=auto @rollout.name=tim @rollout.tensor_model_parallel_size=1 @rollout.top_p={top_p}")
    turned_on = plan["feature"][0]
    report = probe(lambda dtype: load_model(tiny_moe, dtype), [[3, 4]], 2, Sampling(top_p=top_p))
    advice = str(report).partition("auto turns on")[2].partition(":")[0]
    keys = {"FP32 head": "fp32_lm_head", "routing replay": "routing_replay", "sampling replay": "sampling_replay"}
    assert {fix for fix in keys if fix in advice} == {fix for fix, key in keys.items() if key in turned_on}
    assert ("sampling replay" in advice) == (top_p < 1)


@pytest.mark.parametrize("recipe", ["auto", "moe"])
def test_a_real_launch_prints_the_same_plan_before_its_driver_is_built(dry_run, tiny_moe, capsys, recipe):
    planned = dry_run(f"+tim={recipe}")
    launch(config := configured(f"@model.path={tiny_moe} +tim={recipe}"), on_cpu=False)
    with mock.patch("tim_adapters.verl.trainer.driver.Driver", side_effect=SystemExit), pytest.raises(SystemExit):
        attach(object(), config, "v0")
    printed = sections_of(capsys)
    assert sorted(printed.pop("sets")) == sorted(planned.pop("sets"))
    assert printed == planned


def test_a_sequence_that_is_split_over_ranks_spares_each_its_share(dry_run):
    sizes = "data.max_prompt_length=1000 data.max_response_length=3000 @actor.ppo_micro_batch_size_per_gpu=2"
    plan = dry_run(f"+tim=dense {sizes} @actor.fsdp_config.ulysses_sequence_parallel_size=4")
    assert "up to 2,000 tokens" in plan["memory"][0]


def test_a_launch_with_a_fused_kernel_is_promised_no_memory(dry_run):
    [head] = dry_run("+tim=dense @model.use_fused_kernels=true")["memory"]
    assert "about the same" in head


def test_monitor_changes_no_loss_and_no_memory(dry_run):
    plan = dry_run("+tim=monitor")
    assert plan["loss"] == ["the policy loss is vanilla", "no token is reweighted by the plugin"]
    assert plan["memory"] == ["no change to the logits, and no routes"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+tim=auto ++tim.gaurd=stop ++tim.dry_run=true", "guard"),
        ("+tim=auto ++tim.dry_run=yes", "expected true or false"),
        ("+tim=monitor @rollout.temperature=0 ++tim.dry_run=true", "temperature"),  # which a real launch trains without
    ],
)
def test_a_launch_that_would_not_work_as_asked_is_an_error(overrides, message):
    with pytest.raises(TimError, match=message):
        launch(configured(overrides), on_cpu=False)


def test_false_is_a_real_launch(tiny_moe):
    launch(config := configured("+tim=monitor ++tim.dry_run=false"), on_cpu=False)
    assert "dry_run" not in config.tim


@pytest.mark.slow
def test_main_ppo_exits_before_ray_starts_and_needs_no_weights(tiny_moe, tmp_path):
    (tmp_path / "model").mkdir()
    for path in tiny_moe.iterdir():
        if path.suffix != ".safetensors":
            (tmp_path / "model" / path.name).write_bytes(path.read_bytes())
    overrides = ["actor_rollout_ref.model.path=model", "actor_rollout_ref.rollout.name=vllm", "+tim@tim=auto"]
    command = [sys.executable, "-m", "verl.trainer.main_ppo", *overrides, "++tim.dry_run=true"]
    log = run_command(command, tmp_path, environment(tmp_path))
    assert "routing_replay     | on" in log
    assert "Nothing was started" in log
    assert "Ray" not in log
