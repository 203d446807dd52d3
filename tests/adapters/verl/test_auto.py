import copy
import json
import re
import shutil

import pytest
import verl
from transformers import LlamaConfig, Qwen3VLMoeConfig

from tests.adapters.verl.test_alignment_settings import configured
from tim_adapters.verl.launch import launch, prepare
from tim_plugin import TimError

THEIRS = "algorithm.rollout_correction"
ALL = {"token_passthrough", "fp32_lm_head", "routing_replay", "tis"}


@pytest.fixture
def start(tiny_moe, capsys):
    """The launcher's part and then the driver's. Returns the config, what is on, and why the rest is off."""

    def start(overrides="", model=tiny_moe, recipe="auto"):
        config = configured(f"+tim={recipe} @model.path={model} @model.tokenizer_path={tiny_moe} {overrides}")
        launch(config, on_cpu=False)
        tim = prepare(config)
        rows = re.findall(r"tim \| auto +\| (\w+) +\| (on|OFF) +\| (.*)", capsys.readouterr().out)
        on = {key for key, value in tim if value is True} - {"exact", "bypass"} | ({"tis"} & set(tim.corrections))
        assert recipe == "moe" or (len(rows) == 6 and on == {feature for feature, state, _ in rows if state == "on"})
        return config, on, {feature: reason for feature, state, reason in rows if state == "OFF"}

    return start


@pytest.mark.parametrize("overrides", ["", "model_engine=megatron @rollout.name=sglang"])
def test_for_a_moe_it_is_the_moe_recipe(start, overrides):
    (ours, on, _), (named, _, _) = start(overrides), start(overrides, recipe="moe")
    assert on == ALL == set(prepare(ours).implied)
    assert prepare(ours).model_copy(update={"implied": []}) == prepare(named)
    assert (ours.actor_rollout_ref, ours.ray_kwargs) == (named.actor_rollout_ref, named.ray_kwargs)


@pytest.mark.parametrize(
    ("overrides", "off", "reason"),
    [
        ("model_engine=megatron @model.use_fused_kernels=true @model.use_remove_padding=false", set(), ""),
        ("model_engine=veomni distillation.enabled=true", set(), ""),
        ("@model.enable_activation_offload=true", set(), ""),
        ("model_engine=megatron @actor.megatron.pad_to_length=true", {"routing_replay"}, "^it does not .*=False$"),
        ("model_engine=torchtitan", {"fp32_lm_head", "routing_replay"}, "the trainer 'torchtitan'"),
        ("@rollout.name=trtllm", {"fp32_lm_head", "routing_replay"}, "the rollout engine 'trtllm'"),
        ("+@rollout.agent.agent_loop_manager_class=my.Manager", {"token_passthrough", "routing_replay"}, "my.Manager"),
        (f"{THEIRS}.rollout_is=token", {"tis"}, "its own correction"),
        (f"{THEIRS}.rollout_is=token {THEIRS}.bypass_mode=true", {"tis"}, "its own correction"),
        ("++tim.corrections.tis=null ++tim.fp32_lm_head=false", {"tis", "fp32_lm_head"}, "as you set it"),
        ("++tim.exact=true", {"fp32_lm_head", "routing_replay"}, "nothing to remove"),
    ],
)
def test_only_what_cannot_work_is_left_out_and_the_reason_is_printed(start, overrides, off, reason):
    config, on, reasons = start(overrides)
    assert on == ALL - off and all(re.search(reason, reasons[feature]) for feature in off)
    assert config.actor_rollout_ref.rollout.enable_rollout_routing_replay == ("routing_replay" in on)


@pytest.mark.parametrize("overrides", ["@rollout.top_p=0.9", "@rollout.top_k=20 ++tim.exact=true"])
def test_truncated_sampling_is_replayed(start, overrides):
    assert "sampling_replay" in start(overrides)[1]


def test_the_model_decides_the_rest(start, tiny_moe, tmp_path):
    LlamaConfig(architectures=["LlamaForCausalLM"], num_hidden_layers=1).save_pretrained(tmp_path / "dense")
    config, on, reasons = start(model=tmp_path / "dense")
    assert on == ALL - {"routing_replay"} and "dense" in reasons["routing_replay"]
    assert not config.actor_rollout_ref.rollout.enable_rollout_routing_replay

    sizes = {"text_config": {"num_hidden_layers": 1}, "vision_config": {"depth": 1}}
    Qwen3VLMoeConfig(architectures=["Qwen3VLMoeForConditionalGeneration"], **sizes).save_pretrained(tmp_path / "vl")
    assert start(model=tmp_path / "vl")[1] == ALL
    assert start("model_engine=megatron", tmp_path / "vl")[1] == ALL

    remote = shutil.copytree(tiny_moe, tmp_path / "remote")
    settings = json.loads((remote / "config.json").read_text()) | {"auto_map": {"AutoModelForCausalLM": "mine.Model"}}
    (remote / "config.json").write_text(json.dumps(settings))
    (remote / "mine.py").write_text("import a_kernel_that_only_workers_have")
    assert "cannot build the model" in start("@model.trust_remote_code=true", remote)[2]["routing_replay"]


def test_other_recipes_combine_with_it_and_keep_their_word(start):
    config, on, _ = start("++tim.corrections.tis.upper=3", recipe="[auto,opsm]")
    assert on == ALL and (config.tim.corrections.tis.upper, config.tim.corrections.opsm.delta) == (3, 0.1)
    with pytest.raises(TimError, match="fp32_lm_head does not work with the trainer 'torchtitan'"):
        start("model_engine=torchtitan", recipe="[auto,dense]")
    with pytest.raises(TimError, match="Did you mean 'corrections'"):
        start("++tim.corections.tis.upper=3")


@pytest.mark.parametrize(
    ("overrides", "version", "reason"),
    [
        ("@rollout.temperature=0", "0.9.1", "greedy"),
        ("", "0.7.1", "0.7.1"),
    ],
)
def test_where_nothing_can_work_the_launch_is_verls_own_and_says_so(overrides, version, reason, monkeypatch, capsys):
    monkeypatch.setattr(verl, "__version__", version)
    config = configured(f"+tim=auto {overrides}")
    expected, expected.tim = copy.deepcopy(config), None
    launch(config, on_cpu=False)
    assert config == expected and re.search(f"runs without the plugin: .*{reason}", capsys.readouterr().err)
    with pytest.raises(TimError, match=reason):
        launch(configured(f"+tim=auto ++tim.guard=stop {overrides}"), on_cpu=False)


def test_quantisation_is_matched_where_it_can_be(start):
    assert start()[2]["match_quantization"] == "the rollout is not quantised"
    assert start("@rollout.quantization=fp8")[1] == ALL | {"match_quantization"}
    assert "does not know" in start("@rollout.quantization=ascend")[2]["match_quantization"]
