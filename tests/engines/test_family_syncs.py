"""The sync check on vLLM's and SGLang's own model classes and weight loaders, with one rank and with two."""

import pickle
import re
import sys

import pytest

from tests.engines.families import FAMILIES, QUANTISED
from tests.engines.stacks import ENGINES, Stack
from tests.launcher import ROOT, environment, launch
from tim_plugin import SyncCheck
from tim_plugin.guard.weights.faults import Kind, Reason

pytestmark = pytest.mark.slow

SIZES = (1, 2)
# What an engine computes from a weight, or reorders within it.
TRANSFORMED = re.compile(r"\.(A|conv1d\.weight)$")
# Copies that are verified only with their weight, and only where it is not quantised.
COPIES = re.compile(r"\.(gemma_weight|w_kc|w_vc|W_UK_T|W_UV)$")
# Of each story: the kind of fault, its tensor, and whether it is on the last rank alone.
FAULTS = {
    "sign": (Kind.WRONG, r"\.o_proj\.weight", True),
    "unsent": (Kind.UNSENT, r"\.o_proj\.weight", False),
    "norm": (Kind.WRONG, r"norm\.weight", True),
    "head": (Kind.WRONG, r"lm_head\.weight", False),
    "bias": (Kind.WRONG, r"e_score_correction_bias", False),
    "shard": (Kind.WRONG, r"\.o_proj\.weight", True),
    "frozen": (Kind.FROZEN, r"layers\.1\..*\.o_proj\.weight", False),
    "rotary": (Kind.LOST_CONSTANT, r"cos_sin_cache", False),  # the ranks of one process share it
    "address": (Kind.MOVED, r"\.o_proj\.weight", True),
    "zero scales": (Kind.INVALID_SCALE, r"\.o_proj\.weight_scale_inv", True),
}
# The copies that a warm-up on dummy weights leaves behind, and the first sync that shows each.
WARMED_UP = {
    ("sglang", "GLM-4 MoE"): ("_weight_fp32", 0),
    ("vllm", "Qwen3.5-MoE"): ("_combined_gate_weight", 0),
}


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def results(request, tmp_path_factory):
    """The engine, and by family, size and story, the result of each sync."""
    folder = tmp_path_factory.mktemp(request.param)
    command = [sys.executable, "-m", "tests.engines.programs.syncs", request.param]
    launch(command, folder, environment(folder, ENGINES[request.param], Stack(("families",), {})))

    def follow(syncs):
        check = SyncCheck()
        return [check(*sync) for sync in syncs]

    saved = pickle.loads((folder / "syncs.pickle").read_bytes())
    return request.param, {key: {name: follow(syncs) for name, syncs in saved[key].items()} for key in saved}


def every(families):
    return pytest.mark.parametrize(("family", "size"), [(family, size) for family in families for size in SIZES])


@every(FAMILIES)
def test_a_healthy_sync_is_verified_or_named_as_unchecked(results, family, size):
    for result in results[1][family, size]["healthy"]:
        assert result.findings == []
        assert all(TRANSFORMED.search(tensor.name) for tensor in result.unchecked)
        assert result.verified + sum(tensor.share for tensor in result.unchecked) == pytest.approx(1)


@every(FAMILIES)
def test_each_fault_is_found_at_the_first_sync_that_can_show_it(results, family, size):
    stories = results[1][family, size]
    absent = {
        "head": family == "Gemma 3",  # it is tied
        "bias": family not in ("DeepSeek-V3", "GLM-4 MoE"),
        "shard": size == 1,
        "frozen": family not in QUANTISED,
        "zero scales": family not in QUANTISED,
        "rotary": family == "Nemotron-H",
    }
    for story, (kind, name, is_on_last_rank) in FAULTS.items():
        if not absent.get(story):
            faults = [fault for fault in stories[story][-1].faults if re.search(f"{name}$", fault.name)]
            assert {fault.kind for fault in faults} == {kind}, story
            assert not is_on_last_rank or {fault.ranks for fault in faults} == {(size - 1,)}, story


@every(FAMILIES)
def test_a_wrong_tensor_never_passes_for_one_that_the_engine_transforms(results, family, size):
    [result] = results[1][family, size]["everywhere"]
    assert all(TRANSFORMED.search(tensor.name) or COPIES.search(tensor.name) for tensor in result.unchecked)
    assert result.verified == 0


@every(FAMILIES)
def test_a_copy_from_the_warm_up_is_named_and_no_other_family_raises_an_alarm(results, family, size):
    engine, found = results
    name, first = WARMED_UP.get((engine, family), (None, 2))
    for version, result in enumerate(found[family, size]["warmed up"]):
        named = {(fault.kind, fault.name.rpartition(".")[2]) for fault in result.faults}
        assert named == ({(Kind.STALE_COPY, name)} if version >= first else set())
    assert found[family, size]["refreshed"][-1].faults == []


@pytest.mark.parametrize("size", SIZES)
def test_experts_in_a_gpu_kernel_s_layout_are_verified(results, size):
    engine, found = results
    for story in ("cutlass", "transposed") if engine == "sglang" else ("cutlass",):
        [result] = found["Qwen3-MoE", size][story]
        assert result.verified == 1, story


@every(QUANTISED)
def test_fp8_is_no_fault_and_is_verified_where_it_was_sent_or_its_scheme_is_known(results, family, size):
    stories = results[1][family, size]
    assert not any(result.findings for result in stories["fp8"])
    assert stories["fp8"][-1].verified < 0.2
    assert Reason.QUANTIZED in {tensor.reason for tensor in stories["fp8"][-1].unchecked}
    for [result] in (stories["fp8 checkpoint"], stories["known fp8"]):
        assert result.findings == []
        assert result.verified + sum(tensor.share for tensor in result.unchecked if COPIES.search(tensor.name)) > 0.999


def test_the_docs_have_these_shares(results):
    engine, found = results
    page = (ROOT / "docs" / "support.md").read_text().partition("### The sync check")[2]
    for family in FAMILIES:
        cells = re.search(rf"(?m)^\| {re.escape(family)} \|(.*)", page)[1].split("|")
        shares = [f"{found[family, size]['healthy'][-1].verified * 1000 // 1 / 10:g}" for size in SIZES]
        assert [cell.strip() for cell in cells[2 * (engine == "sglang") :][:2]] == shares, family
