import copy
import json
import re
import shutil

import pytest
import torch
import verl
from omegaconf import open_dict
from transformers import AutoConfig, LlamaConfig, Qwen3MoeForCausalLM, Qwen3VLMoeConfig

from tests.adapters.verl.test_alignment_settings import configured
from tests.align.models import FAMILIES
from tim_adapters.verl.launch import launch, prepare
from tim_plugin import TimError

THEIRS = "algorithm.rollout_correction"
ALL = {"token_passthrough", "fp32_lm_head", "routing_replay", "tis"}
MEGATRON = "model_engine=megatron @actor.megatron"
TRANSFORMER = "model_engine=megatron +@actor.megatron.override_transformer_config"
BUILT_IN = "@rollout.name=tim @rollout.tensor_model_parallel_size=1"
TOP_K = "distillation.enabled=true distillation.distillation_loss.loss_mode=forward_kl_topk"


@pytest.fixture
def start(tiny_moe, capsys):
    """The launcher's part and then the driver's. Returns the config, what is on, and why the rest is off."""

    def start(overrides="", model=tiny_moe, recipe="auto"):
        config = configured(f"+tim={recipe} @model.path={model} @model.tokenizer_path={tiny_moe} {overrides}")
        launch(config, on_cpu=False)
        tim = prepare(config)
        rows = re.findall(r"tim \| auto +\| (\w+) +\| (on|OFF) +\| (.*)", capsys.readouterr().out)
        on = {key for key, value in tim if value is True} - {"exact", "bypass", "repair"}
        on |= {"tis"} & set(tim.corrections)
        assert recipe == "moe" or (len(rows) == 6 and on == {feature for feature, state, _ in rows if state == "on"})
        return config, on, {feature: reason for feature, state, reason in rows if state == "OFF"}

    return start


@pytest.mark.parametrize("overrides", ["", "model_engine=megatron @rollout.name=sglang"])
def test_for_a_moe_it_is_the_moe_recipe(start, overrides):
    (ours, on, _), (named, _, _) = start(overrides), start(overrides, recipe="moe")
    assert on == ALL == set(prepare(ours).implied)
    assert prepare(ours).model_copy(update={"implied": []}) == prepare(named)
    if not overrides:  # only under auto may vLLM go without the head
        [block] = ours.actor_rollout_ref.rollout.engine_kwargs.vllm.additional_config.values()
        with open_dict(block):
            assert block.pop("head_is_optional")
    assert (ours.actor_rollout_ref, ours.ray_kwargs) == (named.actor_rollout_ref, named.ray_kwargs)


@pytest.mark.parametrize(
    ("overrides", "off", "reason"),
    [
        ("model_engine=megatron @model.use_fused_kernels=true @model.use_remove_padding=false", set(), ""),
        ("model_engine=veomni distillation.enabled=true", set(), ""),
        ("@model.enable_activation_offload=true", set(), ""),
        ("model_engine=megatron @actor.megatron.pad_to_length=true", {"routing_replay"}, "^it does not .*=False$"),
        (f"{MEGATRON}.router_replay.mode=R3", {"routing_replay"}, "veRL's own R3"),
        (
            f"{MEGATRON}.tensor_model_parallel_size=2 @actor.megatron.sequence_parallel=false",
            {"routing_replay"},
            "unless sequence_parallel=True",
        ),
        (f"{TRANSFORMER}.cuda_graph_impl=local", {"routing_replay"}, "CUDA graph"),
        (f"{TRANSFORMER}.enable_cuda_graph=true", {"routing_replay"}, "CUDA graph"),
        (f"{TRANSFORMER}.cuda_graph_impl=none", set(), ""),
        (f"{TRANSFORMER}.moe_router_load_balancing_type=sinkhorn", {"routing_replay"}, "sinkhorn"),
        (f"{TRANSFORMER}.moe_router_topk=3", {"routing_replay"}, "top_k=3"),
        (f"{TRANSFORMER}.fp8_output_proj=true", {"fp32_lm_head"}, "MXFP8"),
        ("@actor.calculate_sum_pi_squared=true", {"fp32_lm_head"}, "more memory"),
        ("@model.lora_rank=4 @model.target_modules=[q_proj,lm_head]", {"fp32_lm_head"}, "more memory"),
        ("trainer.device=npu", {"fp32_lm_head", "routing_replay"}, "an NPU"),
        ("model_engine=torchtitan", {"fp32_lm_head", "routing_replay"}, "the trainer 'torchtitan'"),
        ("@rollout.name=trtllm", {"fp32_lm_head", "routing_replay"}, "the rollout engine 'trtllm'"),
        ("+@rollout.agent.agent_loop_manager_class=my.Manager", {"token_passthrough", "routing_replay"}, "my.Manager"),
        (f"{THEIRS}.rollout_is=token", {"tis"}, "its own correction"),
        (f"{THEIRS}.rollout_is=token {THEIRS}.bypass_mode=true", {"tis"}, "its own correction"),
        ("++tim.corrections.tis=null ++tim.fp32_lm_head=false", {"tis", "fp32_lm_head"}, "as you set it"),
        ("++tim.exact=true", {"fp32_lm_head", "routing_replay"}, "already removes this mismatch"),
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


@pytest.mark.parametrize(
    ("family", "reason"), [("nemotron_h", "where veRL finds"), ("deepseek_v4", "score_function=sqrtsoftplus")]
)
def test_routes_that_only_fsdp_can_replay_are_left_off_on_megatron(start, tmp_path, family, reason):
    config = AutoConfig.for_model(family, **FAMILIES[family])
    config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
    config.save_pretrained(tmp_path)
    assert start(model=tmp_path)[1] == ALL
    assert reason in start("model_engine=megatron", tmp_path)[2]["routing_replay"]


def test_a_model_that_masks_some_logits_keeps_the_stock_head(start, monkeypatch):
    forward = Qwen3MoeForCausalLM.forward

    def masking(*args, **kwargs):
        output = forward(*args, **kwargs)
        output.logits[..., 7] = -torch.inf
        return output

    monkeypatch.setattr(Qwen3MoeForCausalLM, "forward", masking)
    assert "more memory" in start()[2]["fp32_lm_head"]


@pytest.mark.parametrize(
    ("overrides", "off"),
    [
        (f"model_engine=veomni {TOP_K}", "fp32_lm_head"),
        (f"model_engine=megatron {BUILT_IN} @rollout.top_p=0.9", "sampling_replay"),
    ],
)
def test_a_fused_kernel_stays_where_nothing_as_small_would_take_its_place(start, overrides, off):
    config, _, reasons = start(f"@model.use_fused_kernels=true {overrides}")
    assert config.actor_rollout_ref.model.use_fused_kernels
    assert "more memory" in reasons[off]


def test_a_torch_that_may_not_multiply_into_float32_is_known_at_start_up(start, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert "ROCm" in start()[2]["fp32_lm_head"]
    assert "fp32_lm_head" in start("++tim.fp32_lm_head=true")[1]

    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.ops.aten.mm, "_overload_names", ["", "out"])  # as in torch 2.7
    assert "no mm(out_dtype=)" in start()[2]["fp32_lm_head"]
    with pytest.raises(TimError, match=r"torch 2\.8 or later"):
        start(recipe="moe")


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
