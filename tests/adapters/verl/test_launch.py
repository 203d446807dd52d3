import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import verl
from omegaconf import OmegaConf

from tests.adapters.verl.configs import composed
from tim_adapters.verl import plugin
from tim_adapters.verl.launch import launch, prepare, settle
from tim_plugin import TimError, register_loss
from tim_plugin.cli.recipes import recipe_texts
from tim_plugin.config.recipes import load_recipes

EXAMPLES = Path(__file__).parents[3] / "examples"
THEIRS = "algorithm.rollout_correction"
LOSS = "actor_rollout_ref.actor.policy_loss.loss_mode"
REJECTION = {"threshold": "auto", "reduce": "mean"}
RECIPES = {
    "monitor": {},
    "bypass": {},
    "agent": {},
    "exact": {},
    "tis": {"tis": {"level": "token", "action": "clip", "lower": None, "upper": 2}},
    "icepop": {"tis": {"level": "token", "action": "mask", "lower": 0.5, "upper": 5}},
    "m2po": {"m2po": {"threshold": 0.04, "variant": "mismatch"}},
    "opsm": {"opsm": {"delta": 0.1, "behavior": "rollout"}},
    "srs-k3-corr-ratio": {"sequence_rejection": REJECTION | {"ratio": "corr", "estimator": "k3"}},
    "srs-k3-ppo-ratio": {"sequence_rejection": REJECTION | {"ratio": "ppo", "estimator": "k3"}},
}
RECIPES["dense"] = RECIPES["moe"] = RECIPES["tis"]
for k in ("k1", "k3"):
    RECIPES[f"tis-srs-{k}-corr-ratio"] = RECIPES["tis"] | {
        "sequence_rejection": REJECTION | {"ratio": "corr", "estimator": k}
    }


def test_hydra_reads_the_other_recipes_as_the_plugin_s_own_reader_does():
    names = sorted(set(recipe_texts()) - {"auto", *RECIPES})
    config = composed(f"+tim=[{','.join(names)}]", "actor_rollout_ref.rollout.quantization=fp8")
    assert names and prepare(config) == load_recipes(names)


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_sets_what_its_name_says(name):
    tim = prepare(composed(f"+tim={name}"))
    assert (tim.corrections, tim.bypass) == (RECIPES[name], name == "bypass")
    assert (tim.routing_replay, tim.fp32_lm_head) == (name == "moe", name in ("dense", "moe"))


def test_recipes_combine_and_the_command_line_wins():
    tim = prepare(composed("+tim=[icepop,opsm,m2po]", "++tim.corrections.tis.upper=3", "++tim.corrections.m2po=null"))
    assert tim.corrections == {"tis": RECIPES["icepop"]["tis"] | {"upper": 3}, **RECIPES["opsm"]}


def test_a_launch_without_an_engine_is_told_to_choose_one():
    with pytest.raises(TimError, match=r"Set actor_rollout_ref\.rollout\.name to vllm"):
        prepare(composed("+tim=moe", "actor_rollout_ref.rollout.name=???"))


def test_the_strict_form_and_bare_keys_mean_the_same():
    assert prepare(composed("+tim@tim=tis")) == prepare(composed("+tim=tis"))
    assert prepare(composed("++tim.corrections.tis.upper=2")) == prepare(composed("+tim=tis"))


def test_the_example_recipe_extends_a_built_in_one():
    tim = prepare(composed(f"hydra.searchpath=['file://{EXAMPLES}/my_recipes']", "+tim=ours"))
    assert (tim.corrections["tis"]["upper"], tim.denominator) == (3, "kept")


@pytest.mark.parametrize("heading", ["", "tim:\n", "# @package _global_\ntim:\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_users_recipe_reads_the_same_however_it_was_saved(tmp_path, heading, encoding):
    (tmp_path / "tim").mkdir()
    text = heading + "  corrections:  # θ\n    tis: {lower: 5e-1, upper: 9}\n"
    (tmp_path / "tim" / "mine.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    config = composed(f"hydra.searchpath=['file://{tmp_path}']", "+tim=mine", "++tim.corrections.tis.upper=4")
    assert prepare(config).corrections == {"tis": RECIPES["tis"]["tis"] | {"lower": 0.5, "upper": 4}}


def test_verls_settings_are_derived_and_paths_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = composed("+tim=bypass", "actor_rollout_ref.rollout.calculate_log_probs=false", "++tim.capture.dir=out")
    launch(config, on_cpu=False)
    assert config.actor_rollout_ref.rollout.calculate_log_probs and config.algorithm.rollout_correction.bypass_mode
    assert prepare(config).capture.dir == str(tmp_path / "out")


def test_a_trainer_with_another_plugin_version_or_none_cannot_read_the_config(monkeypatch):
    config = composed("+tim=tis")
    launch(config, on_cpu=False)
    monkeypatch.setattr("tim_plugin.__version__", "0.0.1")
    with pytest.raises(Exception, match=r"the trainer on .* has tim-plugin 0.0.1"):
        OmegaConf.resolve(config)
    code = "import sys; from omegaconf import OmegaConf; OmegaConf.resolve(OmegaConf.create(sys.stdin.read()))"
    text = OmegaConf.to_yaml(OmegaConf.masked_copy(config, "tim_plugin_version"))
    result = subprocess.run([sys.executable, "-c", code], input=text, capture_output=True, text=True)
    assert result.returncode and "install_tim_plugin_on_every_node" in result.stderr


@pytest.mark.parametrize(
    "overrides",
    [
        f"+tim=monitor {THEIRS}.rollout_is=token {THEIRS}.rollout_rs=seq_mean_k3",
        f"+tim=opsm {THEIRS}.rollout_is=token",
        f"+tim=bypass {THEIRS}.bypass_mode=true",
        f"+tim=monitor {THEIRS}.bypass_mode=true {THEIRS}.rollout_is=token {LOSS}=bypass_mode",
    ],
)
def test_verls_own_corrections_stay_as_they_are_beside_ours(overrides):
    config = composed(*overrides.split())
    before = OmegaConf.to_container(config.algorithm)
    assert prepare(config).bypass == ("bypass" in overrides)
    assert OmegaConf.to_container(config.algorithm) == before


@pytest.mark.usefixtures("clean_registries")
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+tim=tis ++tim.corections.tis.upper=3", "Did you mean 'corrections'"),
        ("+tim=[tis,bypass]", "bypass skips the recompute"),
        (f"+tim=tis {THEIRS}.bypass_mode=true", "Bypass is on through algorithm.rollout_correction.bypass_mode"),
        (f"+tim=bypass {THEIRS}.rollout_rs=seq_mean_k3", "veRL skips .*rollout_rs under bypass"),
        (f"+tim=srs-k3-corr-ratio {THEIRS}.rollout_rs=token_k2", "no exact tim equivalent"),
        (f"+tim=opsm {LOSS}=bypass_mode", "ignores the weights"),
        (f"+tim=tis {LOSS}=gsp", "Did you mean 'gspo'"),
        ("+tim=tis ++tim.losses.mine.scale=2", f"Select it: {LOSS}=mine"),
        (f"+tim=tis {LOSS}=mine", r"\+\+tim.losses.mine.scale=VALUE"),
        (f"+tim=tis {LOSS}=cispo", "registered with both"),
        ("+tim=tis actor_rollout_ref.rollout.temperature=0", "greedy"),
        ("+tim=tis ++tim.capture.dir=???", "tim.capture.dir: Missing"),
        ("+tim=tis ++tim.guard=stop actor_rollout_ref.rollout.name=trtllm", "cannot read the weights of"),
        ("+tim_platform=cpu", "VERL_PLATFORM=cpu"),
    ],
)
def test_a_conflict_is_refused_with_its_fix(overrides, message):
    register_loss("mine")(lambda batch, scale: batch.log_probs)
    register_loss("cispo")(lambda batch: batch.log_probs)
    with pytest.raises(TimError, match=message):
        launch(composed(*overrides.split()), on_cpu=False)


def test_an_unsupported_verl_is_refused_only_with_a_tim_config(monkeypatch):
    monkeypatch.setattr(verl, "__version__", "0.7.1")
    with pytest.raises(TimError, match=r"veRL 0.7.1 is installed.*pip install verl==0.9.1"):
        launch(composed("+tim=tis"), on_cpu=False)
    config = composed()
    launch(config, on_cpu=False)
    assert config == composed()


@pytest.mark.parametrize(
    ("version", "allowed", "warnings"),
    [("0.8.0", "", 0), ("0.10.0.dev", "", 0), ("0.9.0.dev", "", 1), ("0.11.0", "", 1), ("0.7.1", "1", 1)],
)
def test_an_untested_verl_runs_with_one_warning(version, allowed, warnings, monkeypatch, capsys):
    monkeypatch.setattr(verl, "__version__", version)
    monkeypatch.setenv("TIM_ALLOW_UNTESTED_VERL", allowed)
    config = composed("+tim=tis")
    launch(config, on_cpu=False)
    launch(config, on_cpu=False)
    assert settle(config).corrections == RECIPES["tis"]
    assert capsys.readouterr().err.count("not among the tested versions") == warnings


def test_megatron_alignment_on_verl_0_8_is_refused_before_ray_starts(monkeypatch):
    monkeypatch.setattr(verl, "__version__", "0.8.0")
    with pytest.raises(TimError, match=r"routing_replay does not work with the Megatron trainer of veRL 0\.8\.0"):
        launch(composed("+tim=moe", "model_engine=megatron"), on_cpu=False)


def test_run_ppo_checks_a_composed_config_before_ray_starts():
    from verl.trainer.main_ppo import run_ppo

    with pytest.raises(TimError, match="greedy"):
        run_ppo(composed("+tim=tis", "actor_rollout_ref.rollout.temperature=0"), None)


@pytest.mark.parametrize("recipe", ["tis", "auto"])
def test_a_trainer_that_the_plugin_never_sees_is_not_left_to_train_unnoticed(recipe, monkeypatch, capsys):
    from verl.single_controller.ray import ResourcePoolManager

    monkeypatch.setattr(plugin, "_attached", set())
    monkeypatch.setattr(ResourcePoolManager, "_check_resource_available", lambda _: None)  # which asks Ray
    config = composed(f"+tim={recipe}")
    launch(config, on_cpu=False)
    OmegaConf.resolve(config)  # as every task runner does
    with pytest.raises(TimError, match="would have no effect") if recipe == "tis" else nullcontext():
        ResourcePoolManager({}, {}).create_resource_pool()
    assert ("runs without the plugin" in capsys.readouterr().err) == (recipe == "auto")


@pytest.mark.parametrize(
    ("override", "environment", "message"),
    [
        ("++tim.corrections.tis.uper=3", {}, "tim-plugin: tim.corrections.tis.uper is not an option"),
        ("++tim.bypass=false", {"VERL_USE_EXTERNAL_PLUGINS": "none"}, "veRL did not load it"),
        ("++tim.bypass=false", {"PYTHONPATH": "."}, "tim-plugin failed to load: RuntimeError: damaged"),
    ],
)
def test_the_real_launcher_stops_before_ray_starts(tmp_path, override, environment, message):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "wrapt.py").write_text("raise RuntimeError('damaged')")
    result = subprocess.run(
        # Were the check to let this through, veRL's own would stop it for want of a micro-batch size.
        [sys.executable, "-m", "verl.trainer.main_ppo", "+tim=tis", override],
        env=os.environ | environment,
        cwd=tmp_path / "broken" if "PYTHONPATH" in environment else tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr and "ray init" not in result.stdout


def test_without_the_cpu_platform_none_of_it_is_loaded():
    import verl.trainer.ppo.v1  # noqa: F401
    from verl.plugin.platform import PlatformRegistry

    assert "tim_adapters.verl.plugin" in sys.modules
    assert PlatformRegistry.get("cpu") is None
    assert "tim_adapters.verl.cpu.install" not in sys.modules
