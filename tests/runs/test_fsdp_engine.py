"""veRL's FSDP engine with routes, sets and the float32 head, against one plain forward pass for each sequence."""

import contextlib
import copy
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests import draws
from tests.engines.stacks import VEOMNI
from tests.engines.trainer_stacks import SIMULATED_GPU
from tests.launcher import environment, launch
from tim_plugin import replay_routes
from tim_plugin.engine.weights import WeightLoader

pytestmark = pytest.mark.slow
VOCABULARY, LENGTHS = 48, (9, 4, 12, 6)
IMAGE_TOKEN = VOCABULARY - 1
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "pad_token_id": None}
MOE = SIZES | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
MODELS = {
    "qwen3_moe": MOE | {"num_hidden_layers": 3, "mlp_only_layers": [1]},
    "qwen3_moe, all sparse": MOE,
    "granitemoe": SIZES | {"num_local_experts": 4, "logits_scaling": 3.0, "tie_word_embeddings": True},
    "gemma2": SIZES | {"head_dim": 8, "final_logit_softcapping": 2.0},
    "qwen3_vl_moe": {
        "text_config": MOE
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
        "vision_config": VISION | {"deepstack_visual_indexes": [0], "patch_size": 2},
        "image_token_id": IMAGE_TOKEN,
    },
}
BASE = {"model": "qwen3_moe", "routes": True, "sets": True, "head": True, "packed": False, "size": 2, "sp": 1}
BASE |= {
    "dtype": "fp32",
    "temperature": 0.7,
    "lora": {},
    "reference": False,
    "strategy": "fsdp2",
    "offload": False,
    "checkpointing": True,
    "top": False,
    "quantization": None,
}
ON_VEOMNI = {"strategy": "veomni", "model": "qwen3_moe, all sparse"}
CASES = {
    "padded": {},
    "packed, dynamic sizes": {"packed": True},
    "sets without the head": {"head": False},
    "routes alone": {"head": False, "sets": False, "packed": True},
    "scaled and tied": {"model": "granitemoe"},
    "soft-capped": {"model": "gemma2", "routes": False},
    "vision-language": {"model": "qwen3_vl_moe"},
    "bf16": {"dtype": "bf16", "size": 1, "sets": False},
    "LoRA on the head": {"model": "granitemoe", "lora": {"lora_rank": 2, "target_modules": ["q_proj", "lm_head"]}},
    "LoRA's reference": {"lora": {"lora_rank": 2, "target_modules": ["q_proj"]}, "reference": True},
    "FSDP1, routes as for 256 experts": {"strategy": "fsdp", "routes": "uint8"},
    "FSDP1, packed, scaled and tied": {"strategy": "fsdp", "packed": True, "model": "granitemoe"},
    "activation offload": {"offload": True},
    "activation offload on FSDP1": {"offload": True, "strategy": "fsdp", "packed": True},
    "activation offload of whole layers": {"offload": True, "checkpointing": False, "head": False, "sets": False},
    "centred, quantised": {"top": True, "quantization": "int4_group", "packed": True},
    "centred with neither head nor sets": {"top": True, "head": False, "sets": False},
    "centred, quantised, FSDP1": {"top": True, "quantization": "int8_channel", "strategy": "fsdp", "head": False},
    "sequence parallel": {
        "packed": True,
        "sp": 2,
        "top": True,
        "routes": "uint8",
    },  # late, since veRL patches attention for the whole process
    "VeOmni": ON_VEOMNI,
    "VeOmni, sequence parallel": ON_VEOMNI | {"packed": True, "sp": 2},
}


def loader(name):
    return AutoModelForImageTextToText if "_vl_" in name else AutoModelForCausalLM


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fsdp")
    torch.manual_seed(0)
    for name, options in MODELS.items():
        loader(name).from_config(AutoConfig.for_model(name.split(",")[0], **options)).save_pretrained(folder / name)
    ids = [torch.randint(IMAGE_TOKEN, (length,)).index_fill(0, torch.tensor(1), IMAGE_TOKEN) for length in LENGTHS]
    images = [{"pixel_values": torch.randn(4, 24), "image_grid_thw": torch.tensor([[1, 2, 2]])} for _ in ids]
    routes = [torch.rand(length, 2, 4).argsort(-1)[..., :2].to(torch.int8) for length in LENGTHS]
    for rows in routes:
        rows[-1] = -1
    sets, top = draws.invented(ids, [torch.arange(len(row)) > 0 for row in ids], VOCABULARY)
    cases = {name: BASE | changes for name, changes in CASES.items()}
    for case in cases.values():
        typed = [rows.to(torch.uint8) for rows in routes] if case["routes"] == "uint8" else routes
        case |= {"ids": ids, "routes": typed if case["routes"] else None, "sets": sets if case["sets"] else None}
        case["top"] = top if case["top"] else None
        case["images"] = images if "_vl_" in case["model"] else None
    torch.save(cases, folder / "input.pt")

    launch([sys.executable, "-m", "tests.runs.fsdp_ranks"], folder, environment(folder, VEOMNI, SIMULATED_GPU))
    return folder, cases, [torch.load(folder / f"output{rank}.pt", "cpu") for rank in "01"]


def expected(folder, case):
    """The head, the model's own scaling of it, and the sets are applied here by hand."""
    model = loader(case["model"]).from_pretrained(folder / case["model"], attn_implementation="sdpa")
    if case["dtype"] == "bf16":
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16()
    if case["quantization"]:  # the gradient at the engine's weights
        engine = copy.deepcopy(model).bfloat16()
        WeightLoader(engine, case["quantization"]).load(model.state_dict().items())
        model.load_state_dict({key: held for key, held in engine.state_dict().items() if "_proj" in key}, strict=False)
    model.lm_head.register_forward_hook(lambda head, inputs, _: inputs[0].double() @ head.weight.double().T)
    everything = []
    for index, ids in enumerate(case["ids"]):
        replays = case["routes"] is not None and not case["reference"]
        image = case["images"][index] if case["images"] else {}
        with replay_routes(model, case["routes"][index][None]) if replays else contextlib.nullcontext():
            with torch.autocast("cpu", torch.bfloat16, enabled=case["dtype"] == "bf16"):
                logits = (
                    model(ids[None], position_ids=torch.arange(len(ids))[None], **image).logits[0, :-1]
                    / case["temperature"]
                )
            kept = case["sets"][index][1:] if case["sets"] else [[]] * len(logits)
            top = case["top"][index][1:] if case["top"] else [{}] * len(logits)
            log_probs, terms = map(torch.stack, zip(*map(draws.score, logits, ids[1:], kept, top), strict=True))
            (log_probs - terms + 0.1 * torch.distributions.Categorical(logits=logits).entropy()).sum().backward()
        everything.append(log_probs.detach().float())
    return torch.cat(everything), {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("name", CASES)
def test_log_probs_and_gradients(results, name):
    folder, cases, ranks = results
    case, found = cases[name], ranks[0][name]
    log_probs, gradients = expected(folder, case)
    torch.testing.assert_close(found["log_probs"], log_probs, atol=1e-4, rtol=0)  # a bf16 head is off by 1e-2
    assert found["chunked"] == (case["head"] and name != "LoRA on the head")
    if case["offload"] and not case["checkpointing"]:  # stock veRL too restores SDPA's output in the wrong layout
        gradients = {key: value for key, value in gradients.items() if "o_proj" not in key}
    if case["dtype"] == "fp32" and not case["lora"]:
        assert any("gate.weight" in key or "router" in key for key in gradients) == (case["routes"] is not None)
        torch.testing.assert_close({key: found["gradients"][key] for key in gradients}, gradients, atol=2e-3, rtol=1e-3)

    sites = sum(rank[name].get("replayed_sites", 0) for rank in ranks)
    replays = case["routes"] is not None and not case["reference"]
    assert sites == replays * (sum(LENGTHS) - len(LENGTHS)) * 2 * (2 // case["sp"])
    if replays:  # five of six random pairs of experts are not the router's
        assert 0.6 < sum(rank[name]["rerouted_sites"] for rank in ranks) / sites < 1
