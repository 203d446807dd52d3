"""Routes and the float32 head on Megatron-Bridge's models, on two simulated GPUs, against transformers in float32."""

import contextlib
import dataclasses
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.engines import tiny_moe
from tests.engines.test_megatron_alignment import FULL, MASKS, PADDED, PIPELINE, TENSOR, make_inputs, total
from tests.engines.trainer_stacks import MEGATRON, SIMULATED_GPU
from tests.launcher import environment, launch
from tim_plugin import replay_routes
from tim_plugin.hf.routers import route_layout

pytestmark = pytest.mark.slow

IMAGE, IMAGE_START, VIDEO = range(tiny_moe.VOCABULARY - 3, tiny_moe.VOCABULARY)
# veRL's fused kernel needs a width of 128.
TEXT = {"vocab_size": tiny_moe.VOCABULARY, "hidden_size": 128, "intermediate_size": 32, "moe_intermediate_size": 32}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "num_experts_per_tok": 2}
TEXT |= {"initializer_range": 0.05, "pad_token_id": None, "eos_token_id": 1, "num_hidden_layers": 3}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
VISION |= {"patch_size": 2, "num_position_embeddings": 16}
TOKENS = {"image_token_id": IMAGE, "vision_start_token_id": IMAGE_START, "video_token_id": VIDEO}
MODELS = {
    "glm": ("glm4_moe", TEXT | {"num_hidden_layers": 4, "n_routed_experts": 8, "num_nextn_predict_layers": 1}),
    "vl": (
        "qwen3_vl_moe",
        TOKENS
        | {
            "text_config": TEXT | {"num_experts": 8, "rope_parameters": ROPE | {"mrope_section": [4, 2, 2]}},
            "vision_config": VISION | {"deepstack_visual_indexes": [0]},
        },
    ),
    "qwen3.5": (
        "qwen3_5_moe",
        TOKENS
        | {
            "text_config": TEXT
            | {"num_experts": 8, "shared_expert_intermediate_size": 32, "full_attention_interval": 3}
            | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
            | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
            | {"rope_parameters": ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}},
            "vision_config": VISION,
        },
    ),
}
MTP = {"options": {"mtp": {"enable": True, "enable_train": True, "mtp_loss_scaling_factor": 0.0}}}
THAWED = {"freeze_language_model": False}
CASES = {
    "fused kernels, tensor and sequence": ("glm", TENSOR | FULL | {"use_fused_kernels": True, "size": 8}),
    "multi-token prediction": ("glm", MTP | PIPELINE | FULL),
    "Megatron-FSDP": ("glm", {"use_megatron_fsdp": True, "use_distributed_optimizer": True}),
    "LoRA": ("glm", TENSOR | {"options": {"lora": {"rank": 2, "target_modules": ["linear_proj"]}}}),
    "vision-language, tensor and sequence": (
        "vl",
        TENSOR | {"expert_model_parallel_size": 2, "transformer": THAWED | FULL["transformer"]},
    ),
    "vision-language, context": ("vl", {"context_parallel_size": 2, "transformer": THAWED, "size": 8}),
    "Qwen3.5, padded": ("qwen3.5", PADDED | TENSOR | FULL),
}
# bf16 against float32. Qwen3.5's linear attention loses more; in float16 it is as near as the others.
TOLERANCES = {"glm": 0.04, "vl": 0.04, "qwen3.5": 0.2}


def write_model(folder, kind, options):
    loader = AutoModelForImageTextToText if "vision_config" in options else AutoModelForCausalLM
    tiny_moe.write_model(folder)  # for its tokenizer
    torch.manual_seed(0)
    model = loader.from_config(AutoConfig.for_model(kind, **options), dtype=torch.bfloat16)
    model.save_pretrained(folder, save_original_format=kind != "qwen3_5_moe")  # as the makers publish them
    if kind == "glm4_moe":
        add_prediction_layer(folder / "model.safetensors")
    return loader.from_pretrained(folder, dtype=torch.float32)


def add_prediction_layer(path):
    """As GLM's checkpoints hold it: after the decoder's last layer. transformers neither writes nor reads it."""
    weights, width = load_file(path), TEXT["hidden_size"]
    layer = {name.removeprefix("model.layers.3."): value for name, value in weights.items() if ".layers.3." in name}
    layer |= {f"{name}.weight": torch.ones(width) for name in ("enorm", "hnorm", "shared_head.norm")}
    layer["eh_proj.weight"] = torch.randn(width, 2 * width) / 20
    added = {f"model.layers.4.{name}": value.clone() for name, value in layer.items()}
    save_file(weights | added, path, {"format": "pt"})


def with_images(inputs):
    """One token of image in each prompt that has room for it."""
    ids, images = [row % IMAGE for row in inputs["input_ids"]], []
    for row, mask in zip(ids, MASKS, strict=True):
        images.append({})
        if mask.startswith("000"):
            row[:2] = torch.tensor([IMAGE_START, IMAGE])
            images[-1] = {"pixel_values": torch.randn(4, 24), "image_grid_thw": torch.tensor([[1, 2, 2]])}
    return inputs | {"input_ids": ids, "multi_modal_inputs": images}


def score(model, inputs, replays):
    found, images = [], inputs.get("multi_modal_inputs") or [{}] * len(MASKS)
    rows = zip(inputs["input_ids"], inputs["loss_mask"], inputs["routed_experts"], images, strict=True)
    for ids, mask, routes, image in rows:
        if mask.any():
            kinds = {"mm_token_type_ids": (ids == IMAGE).int()[None]} if image else {}
            with replay_routes(model, routes[None]) if replays else contextlib.nullcontext():
                logits = model(ids[None], **image, **kinds).logits[0, :-1]
            found.append(logits.log_softmax(-1).gather(1, ids[1:, None])[mask[1:].bool(), 0])
    return torch.cat(found)


def expect(model, inputs):
    replayed = score(model, inputs, replays=True)
    replayed.sum().backward()
    routers = [weight.grad for name, weight in model.named_parameters() if name.endswith("mlp.gate.weight")]
    gradients = dict(zip(route_layout(model).moe_layers, routers, strict=True)) | {"head": model.lm_head.weight.grad}
    return {"log_probs": replayed.detach(), "free": score(model, inputs, False).detach(), "gradients": gradients}


def prepare(folder):
    models = {name: write_model(folder / name, *recipe) for name, recipe in MODELS.items()}
    layouts = {name: dataclasses.asdict(route_layout(model)) for name, model in models.items()}
    inputs = {name: make_inputs() if name == "glm" else with_images(make_inputs()) for name in models}
    torch.save((CASES, layouts, inputs), folder / "input.pt")
    return {name: expect(model, inputs[name]) for name, model in models.items()}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron_bridge")
    expected = prepare(folder)
    command = [sys.executable, "-m", "tests.engines.programs.megatron_bridge"]
    launch(command, folder, environment(folder, MEGATRON, SIMULATED_GPU))
    ranks = [torch.load(folder / f"rank{rank}.pt", "cpu") for rank in range(2)]
    return {name: [rank[name] for rank in ranks] for name in ranks[0]} | {"expected": expected}


@pytest.mark.parametrize("stage", ["scored", "trained"])
@pytest.mark.parametrize("case", CASES)
def test_log_probs_are_those_of_the_recorded_routes(run, case, stage):
    sampled = torch.tensor([digit == "1" for mask in MASKS for digit in mask[1:]])
    found, expected = run[case][-1][stage]["log_probs"][sampled], run["expected"][CASES[case][0]]
    error, unreplayed = ((found - expected[name]).abs() for name in ("log_probs", "free"))
    assert error.max() < TOLERANCES[CASES[case][0]] and error.mean() < unreplayed.mean() / 4
    sites = sum(max(mask.rfind("1"), 0) for mask in MASKS) * 3
    sites *= 2 if case == "Megatron-FSDP" else 1  # data parallel, with the same batch on both ranks
    assert total(run[case], stage, "replayed_sites") == sites
    assert total(run[case], stage, "rerouted_sites") == sum(rank["scored"]["overruled"] for rank in run[case]) > 0


@pytest.mark.parametrize("case", sorted(CASES.keys() - {"LoRA"}))
def test_gradients_of_routers_and_head(run, case):
    expected = run["expected"][CASES[case][0]]["gradients"]
    found = {layer: gradient for rank in run[case] for layer, gradient in rank["gradients"].items()}
    assert found.keys() == expected.keys()
    for layer, gradient in found.items():
        assert (gradient - expected[layer]).norm() < TOLERANCES[CASES[case][0]] * expected[layer].norm()


@pytest.mark.parametrize("case", CASES)
def test_the_head_is_float32(run, case):
    assert max(run[case][-1]["scored"]["head_errors"]) < 1e-5


def test_the_prediction_layer_has_a_router_which_is_left_alone(run):
    assert sum(rank["routers"] for rank in run["multi-token prediction"]) == 4


def test_the_reference_policy_under_lora_routes_by_itself(run):
    assert [rank["reference"]["overruled"] for rank in run["LoRA"]] == [0, 0]


def test_a_fused_kernel_that_rounds_its_logits_ends_the_run(run):
    assert all("not those of float32 logits" in message for message in run["rounding kernel"])
