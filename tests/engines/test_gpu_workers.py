"""veRL's training workers on two simulated GPUs: `auto` when a feature fails, and the plugin's other calls."""

import sys

import pytest
import torch

from tests.align.models import tiny
from tests.engines import tiny_moe
from tests.engines.trainer_stacks import (
    FSDP1_LINE,
    FSDP2_LINE,
    MEGATRON,
    MEGATRON_LINE,
    RECOMPUTE_LINE,
    SIMULATED_GPU,
)
from tests.launcher import environment, launch

pytestmark = pytest.mark.slow

QUANTISED = "@rollout.name=tim @rollout.quantization=int8_channel"
FUSED = "@model.use_fused_kernels=true"
SPLIT = "@actor.megatron.tensor_model_parallel_size=2 @actor.megatron.expert_model_parallel_size=2"
LINES = {
    "FSDP1": f"{FSDP1_LINE} {FUSED} {QUANTISED}",
    # Here veRL's fused kernel runs only with a tied head. It would find another still sharded.
    "FSDP2": f"{FSDP2_LINE} {FUSED} {QUANTISED} @model.path=tied",
    "Megatron": f"{MEGATRON_LINE} {RECOMPUTE_LINE} {SPLIT} @actor.megatron.expert_tensor_parallel_size=1 {QUANTISED}",
}
# Megatron's stock head waits more often than the plugin's, which would hide some of replay's waits.
TOP_P = "@rollout.name=tim @rollout.top_p=0.9"
WAITS = {
    name: {"stock": line, "auto": f"{line} +tim=auto {switch}"}
    for name, line, switch in (
        ("FSDP2", FSDP2_LINE, ""),
        ("FSDP2, with sets", FSDP2_LINE, TOP_P),
        ("Megatron", f"{MEGATRON_LINE} {RECOMPUTE_LINE}", "++tim.fp32_lm_head=false"),
    )
}
WAITS_WITH_HEAD = {arm: f"{MEGATRON_LINE} {RECOMPUTE_LINE} +tim=auto {arm}" for arm in ("", TOP_P)}
TENSOR_PARALLEL = f"{MEGATRON_LINE} @actor.megatron.tensor_model_parallel_size=2"
JOBS = {
    **{(name, job): (job, 2, line) for name, line in LINES.items() for job in ("stock", "faults", "rounded_head")},
    **{(name, "failed_install"): ("failed_install", 2, LINES[name]) for name in ("FSDP2", "Megatron")},
    ("FSDP2", "no_mixed_product"): ("no_mixed_product", 2, LINES["FSDP2"]),
    "bad sets": ("bad_sets", 1, LINES["FSDP2"]),
    "named": ("refusal", 1, f"{FSDP2_LINE} +tim=moe"),
    "guard: stop": ("refusal", 1, f"{FSDP2_LINE} +tim=auto ++tim.guard=stop"),
    **{(name, "waits", arm): ("waits", 1, line) for name, arms in WAITS.items() for arm, line in arms.items()},
    **{("waits with the head", arm): ("waits", 1, line) for arm, line in WAITS_WITH_HEAD.items()},
    **{("logit_bytes", arm): ("logit_bytes", 2, f"{TENSOR_PARALLEL} {arm}") for arm in ("", "+tim=auto")},
    "exact": ("exact", 1, FSDP2_LINE),
    "Nemotron": ("chosen", 1, "nemotron", MEGATRON_LINE),
}
ROUTES, HEAD = "fallback/routing_replay", "fallback/fp32_lm_head"
on_each_backend = pytest.mark.parametrize("backend", LINES)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu_workers")
    for name in ("moe", "nemotron"):
        tiny_moe.write_model(folder / name)
    tiny_moe.write_model(folder / "tied", tie_word_embeddings=True)
    tiny_moe.write_model(folder / "deep", num_hidden_layers=4)
    tiny_moe.write_model(folder / "wide")  # for its tokenizer
    tiny("qwen3", vocab_size=16384, num_hidden_layers=2).to(torch.bfloat16).save_pretrained(folder / "wide")
    # As in Nemotron-3-Nano, the experts are layers of their own. Here they come last, so only the bridge can tell.
    tiny("nemotron_h", layers_block_type=["mamba", "attention", "moe"]).save_pretrained(folder / "nemotron")
    torch.save(JOBS, folder / "input.pt")
    command = [sys.executable, "-m", "tests.engines.programs.gpu_workers"]
    log = launch(command, folder, environment(folder, MEGATRON, SIMULATED_GPU))
    return torch.load(folder / "output.pt", weights_only=False) | {"log": log}


def assert_same(left, right):
    """Bit for bit, where a rank reports."""
    for key in ("log_probs", "grad_norm"):
        torch.testing.assert_close(left[key], right[key], rtol=0, atol=0)


def fallbacks(sums):
    return {key: value for key, value in sums.items() if key.startswith("fallback/")}


@on_each_backend
def test_with_no_fault_every_feature_takes_effect(run, backend):
    stock, ours = run[backend, "stock"][0], run[backend, "faults"][0]
    assert {"fp32_lm_head", "routing_replay", "match_quantization"} <= set(ours["features"])
    assert not fallbacks(ours["healthy"]["sums"])
    assert ours["healthy"]["sums"]["rerouted_sites"] > 0
    assert not ours["healthy"]["log_probs"].equal(ours["blank routes"]["log_probs"])
    assert not ours["blank routes"]["log_probs"].equal(stock["log_probs"])
    assert not ours["reference"].equal(stock["reference"])


@on_each_backend
def test_a_pass_that_runs_out_of_memory_leaves_nothing_behind(run, backend):
    for rank in run[backend, "faults"]:
        assert 0 < rank["failed pass"]["replayed_sites"] < rank["healthy"]["sums"]["replayed_sites"] / 2
        assert rank["after it"]["sums"] == rank["healthy"]["sums"]
        assert_same(rank["after it"], rank["healthy"])


@on_each_backend
@pytest.mark.parametrize(
    ("fault", "like"),
    [
        ("no routes", "blank routes"),
        ("another top-k", "blank routes"),
        ("an unknown expert", "a blank row"),
        ("a short row", "a blank row"),
    ],
)
def test_rows_with_unusable_routes_route_by_themselves(run, backend, fault, like):
    for rank in run[backend, "faults"]:
        assert_same(rank[fault], rank[like])
        assert fallbacks(rank[fault]["sums"]) == {ROUTES: 1}
        assert not fallbacks(rank[like]["sums"])
        assert_same(rank["healthy again"], rank["healthy"])
        assert not fallbacks(rank["healthy again"]["sums"])


def test_a_row_with_unusable_sets_is_scored_over_the_whole_vocabulary(run):
    [found] = run["bad sets"]
    healthy, mixed, whole = (found[name]["log_probs"] for name in ("healthy", "out of step", "none"))
    assert (healthy > whole).all()
    assert mixed.equal(torch.cat([whole[:8], healthy[8:]]))
    assert not fallbacks(found["healthy"]["sums"])
    for name in ("out of step", "none"):
        assert fallbacks(found[name]["sums"]) == {"fallback/sampling_replay": 1}


@on_each_backend
def test_a_router_that_fails_on_one_rank_ends_replay_on_both(run, backend):
    for rank in run[backend, "faults"]:
        assert_same(rank["after a broken router"], rank["blank routes"])
        assert fallbacks(rank["after a broken router"]["sums"]) == {ROUTES: 1}
        assert not rank["after a broken router"]["sums"].get("replayed_sites")


@on_each_backend
def test_each_kind_of_fallback_is_said_once(run, backend):
    first, second = ([text.partition(",")[0] for text in rank["warnings"]] for rank in run[backend, "faults"])
    assert first == ["routing_replay is left out for rows such as these"]
    assert second == [*first, "routing_replay is off from now on"]


@on_each_backend
def test_a_head_that_fails_on_one_rank_is_stock_s_on_both(run, backend):
    for stock, ours in zip(run[backend, "stock"], run[backend, "rounded_head"], strict=True):
        assert_same(ours["next"], stock)
        assert fallbacks(ours["next"]["sums"]) == {HEAD: 1}
        if backend != "Megatron":  # the fused kernel is back in time for the very pass that finds the fault
            assert ours["first"].equal(stock["log_probs"])


def test_a_gpu_that_refuses_mixed_products_is_found_before_the_first_rollout(run):
    for stock, ours in zip(run["FSDP2", "stock"], run["FSDP2", "no_mixed_product"], strict=True):
        assert ours["before the rollout"] == {HEAD: 1, "off/fp32_lm_head": 1}
        assert_same(ours["next"], stock)


@on_each_backend
def test_after_uninstall_the_actor_and_the_reference_are_stock_s(run, backend):
    for stock, ours in zip(run[backend, "stock"], run[backend, "faults"], strict=True):
        assert_same(ours["uninstalled"], stock)
        torch.testing.assert_close(ours["uninstalled"]["reference"], stock["reference"], rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["FSDP2", "Megatron"])
def test_an_install_that_reached_one_rank_can_be_undone_and_done_again(run, backend):
    for stock, ours in zip(run[backend, "stock"], run[backend, "failed_install"], strict=True):
        assert_same(ours["uninstalled"], stock)
    for first, again in zip(run[backend, "faults"], run[backend, "failed_install"], strict=True):
        assert_same(again["installed again"], first["healthy"])


@pytest.mark.parametrize("case", ["named", "guard: stop"])
def test_a_feature_that_may_not_fall_back_raises(run, case):
    assert "no routed_experts" in run[case][0]


@on_each_backend
def test_the_guard_s_kernel_gives_the_host_s_fingerprint(run, backend):
    found = run[backend, "faults"][0]["fingerprints"]
    assert found["fused"]
    assert found["device"] == found["host"]


@on_each_backend
def test_a_diagnosis_scores_a_row_as_the_step_did(run, backend):
    rank = run[backend, "faults"][0]
    found = rank["diagnosis"]
    expected = rank["healthy"]["log_probs"][13:24]  # of the third row
    for job in ("alone", "together"):
        torch.testing.assert_close(found[job], expected, rtol=0, atol=0.02)
    assert (found["shaken"] - expected).abs().max() > 0.02
    assert found["projected"][1].isfinite().all()


@pytest.mark.parametrize("backend", WAITS)
def test_auto_waits_for_the_device_at_most_twice_in_a_micro_batch(run, backend):
    """Once to check the routes, and once to size the loss. There are four rows and four layers."""
    [stock], [auto] = run[backend, "waits", "stock"], run[backend, "waits", "auto"]
    assert auto[0] - stock[0] == 1
    assert auto[1] - stock[1] == 2


def test_sets_add_no_wait_on_megatron(run):
    assert run["waits with the head", TOP_P] == run["waits with the head", ""]


def test_megatron_s_head_takes_under_a_quarter_of_stock_s_bytes_for_each_logit(run):
    for stock, auto in zip(run["logit_bytes", ""], run["logit_bytes", "+tim=auto"], strict=True):
        assert len(stock) == 4
        assert {case: auto[case] for case in stock if auto[case] > stock[case] / 4} == {}


def test_in_exact_mode_the_trainer_s_log_probs_are_the_engine_s(run):
    [found] = run["exact"]
    assert found["trainer"] == found["engine"]
    assert len(found["engine"]) > 1
    assert found["served"] == found["trainer"]


def test_the_bridge_tells_at_start_up_that_nemotron_s_routes_cannot_be_replayed(run):
    assert run["Nemotron"] == [["fp32_lm_head", "tis", "token_passthrough"]]
    assert "where veRL finds RouteLayout(moe_layers=(0, 1, 2)" in run["log"]
