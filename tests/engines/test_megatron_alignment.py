"""Alignment and score centering in veRL's Megatron engine on two simulated GPUs, against transformers in float32."""

import copy
import dataclasses
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen3Config, Qwen3MoeConfig

from tests import draws
from tests.engines import tiny_moe
from tests.engines.trainer_stacks import MEGATRON, SIMULATED_GPU
from tests.launcher import environment, launch
from tim_plugin import replay_routes
from tim_plugin.align.quantized import match_quantization
from tim_plugin.data.routes import RouteLayout, validate_routes
from tim_plugin.engine.weights import WeightLoader
from tim_plugin.hf.quantization import built_in_scheme

pytestmark = pytest.mark.slow

LAYOUT = RouteLayout(moe_layers=(0, 2, 3), layers=4, experts=8, top_k=2)
TENSOR, PIPELINE = {"tensor_model_parallel_size": 2}, {"pipeline_model_parallel_size": 2}
FULL = {"transformer": {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}}
SELECTIVE = {"transformer": {"recompute_granularity": "selective", "recompute_modules": ["moe"]}}
PADDED = {"use_remove_padding": False}
REPLAYING = {
    "tensor, sequence and expert": ("moe", TENSOR | FULL | {"expert_model_parallel_size": 2}),
    "tensor, dynamic batches": ("moe", TENSOR | {"dynamic": True}),
    "pipeline": ("moe", PIPELINE | SELECTIVE),
    "virtual pipeline": ("moe", PIPELINE | FULL | {"virtual_pipeline_model_parallel_size": 2}),
    "context": ("moe", FULL | {"context_parallel_size": 2}),
    "padded, tensor and sequence": ("moe", PADDED | TENSOR | FULL),
    "padded, context": ("moe", PADDED | {"context_parallel_size": 2, "pad_bshd_to_minibatch_max": False}),
    "padded, pipeline": ("moe", PADDED | PIPELINE | SELECTIVE | {"dynamic": True}),
}
CASES = REPLAYING | {
    "tied, tensor alone": ("tied", TENSOR | {"transformer": {"sequence_parallel": False}}),
    "tied, tensor and sequence": ("tied", TENSOR),
    "tied, pipeline": ("tied", PIPELINE),
}
DRAWN = {"sampling_replay": "kept_set", "score_centering": {}, "corrections": {"tis": {}}}
ROUTED, EXPERT = {"routing_replay": True, "fp32_lm_head": True}, {"expert_model_parallel_size": 2}
METHODS = {
    "draws, tensor": ("tied", TENSOR | {"tim": DRAWN}),
    "draws, context": ("moe", {"context_parallel_size": 2, "tim": DRAWN | ROUTED}),
    "draws, padded, pipeline": ("tied", PADDED | PIPELINE | {"tim": DRAWN | {"fp32_lm_head": True}}),
    "fp8_block": ("moe", TENSOR | EXPERT | FULL | {"tim": ROUTED, "quantization": "fp8_block"}),
    "int8_channel": ("tied", TENSOR | {"tim": {}, "quantization": "int8_channel"}),
    "int4_group": (
        "moe",
        TENSOR
        | {
            "tim": ROUTED | {"fp32_router": True},
            "quantization": "int4_group",
            "transformer": {"moe_router_dtype": "fp32"},
        },
    ),
}
# 1 is a sampled token. The lengths need padding; two sequences end in a tool's result, and one is veRL's filler.
MASKS = ("000111111", "00011001110000", "00111", "000011111111", "00", "0011100", "0001111111", "011")
TOLERANCE = 0.06  # bf16 against float32


def write_models(folder: Path) -> None:
    shared = {
        "vocab_size": tiny_moe.VOCABULARY,
        "num_hidden_layers": LAYOUT.layers,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "initializer_range": 0.1,
    }
    experts = {"num_experts": LAYOUT.experts, "num_experts_per_tok": LAYOUT.top_k, "moe_intermediate_size": 32}
    configs = {
        "moe": Qwen3MoeConfig(**shared, **experts, mlp_only_layers=[1], norm_topk_prob=True, router_aux_loss_coef=0.0),
        "tied": Qwen3Config(**shared, tie_word_embeddings=True),
    }
    for name, config in configs.items():
        tiny_moe.write_model(folder / name)  # for its tokenizer
        with torch.random.fork_rng():
            torch.manual_seed(0)
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / name)


def make_inputs() -> dict[str, list[Tensor]]:
    random = torch.Generator().manual_seed(0)
    masks = [torch.tensor([int(digit) for digit in mask]) for mask in MASKS]
    routes = []
    for mask in masks:
        needed = int(mask.nonzero()[-1]) if mask.any() else len(mask)
        rows = torch.rand(needed, len(LAYOUT.moe_layers), LAYOUT.experts, generator=random).topk(LAYOUT.top_k).indices
        routes.append(validate_routes(rows, LAYOUT, mask) if mask.any() else torch.zeros_like(rows, dtype=LAYOUT.dtype))
    ids = [torch.randint(tiny_moe.VOCABULARY, mask.shape, generator=random) for mask in masks]
    return {"input_ids": ids, "loss_mask": masks, "routed_experts": routes}


def expect(folder: Path, inputs: dict[str, list[Tensor]]) -> dict:
    """The sampled tokens' log-probs and the gradients of their sum. Rows with no route affect neither."""
    model, found = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), []
    routers = [layer.mlp.gate for layer in model.model.layers if hasattr(layer.mlp, "gate")]

    def choose(experts: Tensor, router: torch.nn.Module, args: tuple[Tensor], _: object) -> tuple[Tensor, ...]:
        logits = args[0] @ router.weight.T
        return logits, logits.gather(1, experts).softmax(-1), experts

    for ids, mask, routes in zip(inputs["input_ids"], inputs["loss_mask"], inputs["routed_experts"], strict=True):
        routes = routes.long().clamp(min=0)
        hooks = [router.register_forward_hook(partial(choose, routes[:, i])) for i, router in enumerate(routers)]
        found.append(model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[mask[1:].bool(), 0])
        for hook in hooks:
            hook.remove()
    torch.cat(found).sum().backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters(remove_duplicate=False)}
    return {"log_probs": torch.cat(found).detach(), "gradients": gradients}


@pytest.fixture(scope="module")
def run(tmp_path_factory: pytest.TempPathFactory) -> dict:
    folder, inputs = tmp_path_factory.mktemp("megatron_alignment"), make_inputs()
    write_models(folder)
    torch.save((CASES, dataclasses.asdict(LAYOUT), inputs), folder / "input.pt")
    recorded = draws.invented(inputs["input_ids"], inputs["loss_mask"], tiny_moe.VOCABULARY)
    torch.save((METHODS, draws.as_fields(*recorded)), folder / "methods.pt")
    command = [sys.executable, "-m", "tests.engines.programs.megatron_alignment"]
    launch(command, folder, environment(folder, MEGATRON, SIMULATED_GPU))
    ranks = [torch.load(folder / f"rank{rank}.pt", "cpu") for rank in range(2)]
    return {name: [rank[name] for rank in ranks] for name in ranks[0]} | {
        "expected": {model: expect(folder / model, inputs) for model in ("moe", "tied")},
        "folder": folder,
        "inputs": inputs,
        "draws": recorded,
        "sampled": torch.cat([mask[1:] for mask in inputs["loss_mask"]]).bool(),
    }


def total(ranks: list[dict], stage: str, count: str) -> float:
    return sum(rank[stage]["counts"][count] for rank in ranks)


@pytest.mark.parametrize("stage", ["scored", "trained"])
@pytest.mark.parametrize("case", CASES)
def test_log_probs(run: dict, case: str, stage: str) -> None:
    found = run[case][-1][stage]["log_probs"][run["sampled"]]
    assert (found - run["expected"][CASES[case][0]]["log_probs"]).abs().max() < TOLERANCE


@pytest.mark.parametrize("case", CASES)
def test_gradients_of_routers_head_and_embedding(run: dict, case: str) -> None:
    model = CASES[case][0]
    found = [item for rank in run[case] for item in rank["gradients"].items()]
    routers = {f"model.layers.{layer}.mlp.gate.weight" for layer in LAYOUT.moe_layers}
    untied = {"lm_head.weight", *routers} if model == "moe" else set()
    assert dict(found).keys() >= {"model.embed_tokens.weight", *untied}
    for name, gradient in found:
        expected = run["expected"][model]["gradients"][name]
        assert (gradient - expected).norm() < TOLERANCE * expected.norm(), name


@pytest.mark.parametrize("stage", ["scored", "trained"])
@pytest.mark.parametrize("case", REPLAYING)
def test_each_site_with_a_route_is_counted_once(run: dict, case: str, stage: str) -> None:
    sites = sum(max(mask.rfind("1"), 0) for mask in MASKS) * len(LAYOUT.moe_layers)
    overruled = sum(rank["scored"]["overruled"] for rank in run[case])
    assert total(run[case], stage, "replayed_sites") == sites
    assert 0 < total(run[case], stage, "rerouted_sites") == overruled < sites


@pytest.mark.parametrize("stage", ["reference", "no routes", "no routes in uint8"])
@pytest.mark.parametrize("case", REPLAYING)
def test_routers_choose_with_the_adapter_off_or_rows_of_no_route(run: dict, case: str, stage: str) -> None:
    assert [rank[stage]["overruled"] for rank in run[case]] == [0, 0]
    assert total(run[case], stage, "replayed_sites") == total(run[case], stage, "rerouted_sites") == 0
    own = run[case][-1][stage]["log_probs"][run["sampled"]]
    assert (own - run["expected"]["moe"]["log_probs"]).abs().max() > 5 * TOLERANCE


@pytest.mark.parametrize("case", REPLAYING)
def test_routes_wait_only_for_a_recompute_and_at_one_byte_each(run: dict, case: str) -> None:
    is_recomputed = "transformer" in REPLAYING[case][1]
    assert run[case][-1]["queued"] == ({1} if is_recomputed else set())


@pytest.mark.parametrize("case", CASES)
def test_head_is_float32_before_and_after_an_update(run: dict, case: str) -> None:
    before, after = run[case][-1]["scored"], run[case][-1]["updated"]
    assert max(before["head_errors"]) < 1e-5 and max(after["head_errors"]) < 1e-5
    assert (after["log_probs"] - before["log_probs"]).abs().max() > TOLERANCE


@pytest.mark.parametrize("case", CASES)
def test_checkpoint_keys_stay(run: dict, case: str) -> None:
    assert [rank["keys"] for rank in run[case]] == [rank["stock_keys"] for rank in run[case]]


@pytest.mark.parametrize("case", METHODS)
def test_sets_centering_and_quantisation_give_the_log_probs_and_gradients_of_transformers(run: dict, case: str) -> None:
    (name, settings), inputs, expected, total = METHODS[case], run["inputs"], [], 0
    model = AutoModelForCausalLM.from_pretrained(run["folder"] / name, dtype=torch.float32)
    if quantization := settings.get("quantization"):
        match_quantization(model, built_in_scheme(quantization, torch.bfloat16))
    for ids, mask, routes, sets, top in zip(*inputs.values(), *run["draws"], strict=True):
        with replay_routes(model, routes.long().clamp(min=-1)[None]) if name == "moe" and mask.any() else nullcontext():
            logits = model(ids[None]).logits[0].double() / 0.7
        for place in mask.nonzero()[:, 0].tolist():
            drawn = (sets[place], top[place]) if "score_centering" in settings["tim"] else ([], {})
            log_prob, term = draws.score(logits[place - 1], ids[place], *drawn, rule={})
            total += log_prob - term + 0.1 * torch.distributions.Categorical(logits=logits[place - 1]).entropy()
            expected.append(log_prob.item())
    total.backward()
    # An activation that bf16 moves across an FP8 rounding boundary moves by a sixteenth.
    tolerance = TOLERANCE * (2.5 if quantization == "fp8_block" else 1)
    error = run[case][-1]["log_probs"][run["sampled"]] - torch.tensor(expected)
    print(f"error of a log-prob: {error.abs().mean():.4f} on average, at most {error.abs().max():.3f}")
    assert error.abs().max() < tolerance
    gradients = {key: weight.grad for key, weight in model.named_parameters(remove_duplicate=False)}
    first = {"model.layers.0.self_attn.o_proj.weight": run[case][0]["projection"]}
    for key, gradient in (run[case][-1]["gradients"] | run[case][0]["gradients"] | first).items():
        assert (gradient - gradients[key]).norm() < tolerance * gradients[key].norm(), key


@pytest.mark.parametrize("case", ["fp8_block", "int8_channel", "int4_group"])
def test_fused_and_sharded_weights_are_rounded_to_the_engine_s_bits(run: dict, case: str) -> None:
    model, found = AutoModelForCausalLM.from_pretrained(run["folder"] / METHODS[case][0]), run[case][0]["weights"]
    plain = copy.deepcopy(model.state_dict())
    WeightLoader(trainer := copy.deepcopy(model)).load(found.items())
    WeightLoader(model, case).load(plain.items())
    torch.testing.assert_close(trainer.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert sum(not values.equal(plain[key]) for key, values in model.state_dict().items()) > 6 * LAYOUT.layers


def test_activations_are_rounded_only_where_the_engine_s_are(run: dict) -> None:
    """The routers and the head take theirs as they are, and a rank's part of a row need not hold its largest."""
    fp8, int4 = (torch.tensor(run[case][0]["inputs_in_fp8"]).float().mean() for case in ("fp8_block", "int4_group"))
    assert fp8 > 0.6 and int4 < 0.1


def test_routers_are_float32_only_on_request(run: dict) -> None:
    assert run["int4_group"][0]["router_types"] == {torch.float32}
    assert run["fp8_block"][0]["router_types"] == {torch.bfloat16}


def test_reference_policy_gets_the_head_alone(run: dict) -> None:
    for rank in run["reference policy"]:
        assert max(rank["installed"]["head_errors"]) < 1e-5 < 1e-3 < max(rank["stock"]["head_errors"])
        assert rank["installed"]["overruled"] == 0 and rank["counts"] == {}


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("replay off in veRL", "router_replay.mode=R3"),
        ("no sequence parallelism", "sequence_parallel=True"),
        ("token dropping", "moe_expert_capacity_factor"),
        ("other top-k", "top_k=3"),
        ("no layout", "no MoE layers"),
        ("no routes", "no routed_experts"),
        ("sinkhorn", "moe_router_load_balancing_type=sinkhorn"),
        ("fused router", "layer 0 replayed nothing"),
        ("recomputed twice", "recomputed more often"),
        ("rounded logits", "did not come from float32 logits"),
    ],
)
def test_a_switch_that_cannot_take_effect_raises(run: dict, case: str, words: str) -> None:
    for messages in run["refusals"]:
        assert "nothing wrong" not in messages
        assert "later engine" not in messages  # which disconnects the routers from veRL's own replay
        assert words in messages[case]
