"""What a recipe adds to a launch or leaves to veRL, beyond its own keys."""

import pickle

import pytest
from omegaconf import OmegaConf, open_dict

from tests.adapters.verl.configs import composed
from tim_adapters.verl.launch import prepare
from tim_plugin import TimError
from tim_plugin.config.recipes import built_in_recipes

THEIRS = "algorithm.rollout_correction"
TOP_P = "@rollout.top_p=0.95"
# As veRL's later commits have them.
CENTERING = (
    f"{THEIRS}.score_centering=true {THEIRS}.bypass_mode=true @actor.policy_loss.loss_mode=bypass_mode "
    "@rollout.topk_log_probs=32"
)
INVARIANT = "@actor.fsdp_config.batch_invariant=true"


@pytest.fixture(scope="module")
def launch(tiny_moe):
    """The config for a list of recipes. Keys may be ones that this veRL lacks."""
    defaults = pickle.dumps(composed(f"actor_rollout_ref.model.path={tiny_moe}"))

    def launch(recipes, overrides=""):
        with open_dict(config := pickle.loads(defaults)):
            config.tim = OmegaConf.merge(*(OmegaConf.load(built_in_recipes()[name]) for name in recipes.split(",")))
            config.merge_with_dotlist(overrides.replace("@", "actor_rollout_ref.").split())
        return config

    return launch


@pytest.mark.parametrize("sampling", [TOP_P, "@rollout.top_k=50"])
@pytest.mark.parametrize("recipe", ["dense", "moe", "tis", "geo-mask", "opsm", "bypass"])
def test_a_recipe_that_corrects_removes_the_bias_of_truncation(launch, capsys, recipe, sampling):
    config = launch(recipe, sampling)
    tim = prepare(config)
    assert tim.sampling_replay is True
    assert tim.implied == ["sampling_replay"]
    assert config.actor_rollout_ref.rollout.logprobs_mode == "raw_logprobs"
    assert "sampling_replay is on" in capsys.readouterr().out
    assert prepare(config) == tim


def test_score_centering_gets_the_kept_set(launch):
    assert prepare(launch("score-centering", TOP_P)).sampling_replay == "kept_set"


def test_the_bias_is_removed_for_the_correction_of_verl_s_that_takes_the_recipe_s_place(launch):
    assert prepare(launch("dense", f"{TOP_P} {THEIRS}.rollout_is=token")).sampling_replay


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("monitor", TOP_P),
        ("monitor", f"{TOP_P} {THEIRS}.bypass_mode=true"),
        ("dense", ""),
        ("dense", f"{TOP_P} tim.sampling_replay=false"),
        ("dense", f"{TOP_P} tim.corrections.tis=null"),
    ],
)
def test_otherwise_the_engine_s_log_probs_stay_as_they_are(launch, capsys, recipe, overrides):
    config = launch(recipe, overrides)
    assert not prepare(config).sampling_replay
    assert config.actor_rollout_ref.rollout.logprobs_mode == "processed_logprobs"
    assert "bias" not in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    "obstacle",
    [
        "@rollout.engine_kwargs.vllm.logprobs_mode=processed_logprobs",
        "@rollout.agent.agent_loop_manager_class=mine.Manager",
        "@rollout.name=trtllm",
    ],
)
def test_where_the_bias_cannot_be_removed_the_launch_warns_and_starts(launch, capsys, obstacle):
    tim = prepare(launch("tis", f"{TOP_P} {obstacle}"))
    assert not tim.sampling_replay
    assert not tim.implied
    assert "will act on that bias" in capsys.readouterr().err


@pytest.mark.parametrize("recipes", ["moe,tis", "tis,moe", "dense,tis-veto"])
def test_a_tis_that_the_user_named_does_not_give_way(recipes):
    with pytest.raises(TimError, match="would correct twice"):
        prepare(composed(f"+tim=[{recipes}]", f"{THEIRS}.rollout_is=token"))


def test_auto_leaves_the_logits_and_the_correction_to_verl_s_score_centering(launch):
    config = launch("auto", CENTERING)
    tim = prepare(config)
    assert not tim.fp32_lm_head
    assert not tim.corrections
    assert tim.routing_replay
    assert config.actor_rollout_ref.actor.policy_loss.loss_mode == "bypass_mode"


@pytest.mark.parametrize("overrides", [INVARIANT, "@model.lm_head_dtype=float32"])
def test_auto_leaves_the_head_to_a_launch_that_has_its_own(launch, overrides):
    tim = prepare(launch("auto", overrides), in_driver=False)  # this veRL could not build a model with the key
    assert not tim.fp32_lm_head
    assert "tis" in tim.corrections


@pytest.mark.parametrize(
    ("recipe", "overrides", "key"),
    [
        ("dense", CENTERING, "score_centering"),
        ("score-centering", CENTERING, "centre twice"),
        ("kept-set", "@rollout.topk_log_probs=32", "topk_log_probs"),
        ("dense", INVARIANT, "batch_invariant"),
        ("exact", INVARIANT, "batch_invariant"),
        ("exact", "@ref.fsdp_config.batch_invariant=true", "batch_invariant"),
        ("exact", "@model.lm_head_dtype=float32", "lm_head_dtype"),
    ],
)
def test_a_named_feature_is_refused_beside_verl_s_own(launch, recipe, overrides, key):
    with pytest.raises(TimError, match=key):
        prepare(launch(recipe, overrides))


def test_the_newer_keys_at_their_defaults_refuse_nothing(launch):
    defaults = f"{THEIRS}.score_centering=false @rollout.topk_log_probs=0 @actor.fsdp_config.batch_invariant=false"
    newer = launch("auto", f"{defaults} @model.lm_head_dtype=null")
    assert prepare(newer, in_driver=False) == prepare(launch("auto"), in_driver=False)


@pytest.mark.parametrize(
    ("overrides", "is_theirs"),
    [("", True), ("@rollout.name=sglang", False), ("tim.sampling_replay=kept_set", False)],
)
def test_a_recipe_uses_verl_s_float32_head_where_it_exists_and_serves(launch, overrides, is_theirs):
    config = launch("dense", f"@model.lm_head_dtype=null {overrides}")
    assert prepare(config).fp32_lm_head != is_theirs
    assert (config.actor_rollout_ref.model.lm_head_dtype == "float32") == is_theirs
