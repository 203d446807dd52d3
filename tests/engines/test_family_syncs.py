"""The sync check on vLLM's and SGLang's own model classes and weight loaders, with one rank and with two."""

import pickle
import re
import sys

import pytest

from tests.engines.families import FAMILIES, QUANTISED
from tests.engines.stacks import ENGINES, Stack
from tests.launcher import ROOT, environment, launch
from tim_plugin import SyncCheck

pytestmark = pytest.mark.slow

SIZES = (1, 2)
# What an engine computes from a weight, or reorders within it.
TRANSFORMED = re.compile(r"\.(gemma_weight|A|w_kc|w_vc|W_UK_T|W_UV|conv1d\.weight)$")
# What each finding has to say. The fault is on the last rank, or on all.
FAULTS = {
    "sign": r"other values than were sent in \S+\.o_proj\.weight on rank {rank}\.",
    "unsent": r"was sent nothing for \S+\.o_proj\.weight on ",
    "norm": r"other values than were sent in \S+norm\.weight on rank {rank}\.",
    "head": r"lm_head\.weight holds what was sent for \S+embed",
    "bias": r"e_score_correction_bias is float32, and has passed through bfloat16",
    "shard": r"other values than were sent in .* on rank 1",
    "frozen": r"still holds what it made of version 0 of \S+layers\.1\.",
}


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def results(request, tmp_path_factory):
    """The engine, and by family, size and story, the result of each sync."""
    folder = tmp_path_factory.mktemp(request.param)
    command = [sys.executable, "-m", "tests.engines.programs.syncs", request.param]
    launch(command, folder, environment(folder, ENGINES[request.param], Stack(("families",), {})))

    def follow(syncs):
        check = SyncCheck()
        return [check(*each) for each in syncs]

    saved = pickle.loads((folder / "syncs.pickle").read_bytes())
    return request.param, {key: {name: follow(each) for name, each in saved[key].items()} for key in saved}


def every(families):
    return pytest.mark.parametrize(("family", "size"), [(family, size) for family in families for size in SIZES])


@every(FAMILIES)
def test_a_healthy_sync_is_verified_or_named_as_unchecked(results, family, size):
    for result in results[1][family, size]["healthy"]:
        assert result.findings == []
        assert all(TRANSFORMED.search(each.name) for each in result.unchecked)
        assert result.verified + sum(each.share for each in result.unchecked) == pytest.approx(1)


@every(FAMILIES)
def test_each_fault_is_found_at_the_first_sync_that_can_show_it(results, family, size):
    stories = results[1][family, size]
    absent = {
        "head": family == "Gemma 3",  # it is tied
        "bias": family not in ("DeepSeek-V3", "GLM-4 MoE"),
        "shard": size == 1,
        "frozen": family not in QUANTISED,
    }
    for fault, words in FAULTS.items():
        if not absent.get(fault):
            evidence = " ".join(finding.evidence for finding in stories[fault][-1].findings)
            assert re.search(words.format(rank=size - 1), evidence), fault


@every(FAMILIES)
def test_a_wrong_tensor_never_passes_for_one_that_the_engine_transforms(results, family, size):
    [result] = results[1][family, size]["everywhere"]
    assert result.verified == 0 and all(TRANSFORMED.search(each.name) for each in result.unchecked)


@every(QUANTISED)
def test_fp8_is_no_fault_and_is_verified_only_where_it_was_sent(results, family, size):
    stories = results[1][family, size]
    assert not any(result.findings for result in stories["fp8"] + stories["fp8 checkpoint"])
    assert stories["fp8"][-1].verified < 0.2 and stories["fp8"][-1].unchecked[0].reason == "quantised"
    [loaded] = stories["fp8 checkpoint"]
    assert loaded.verified + sum(each.share for each in loaded.unchecked if TRANSFORMED.search(each.name)) > 0.99


def test_the_docs_have_these_shares(results):
    engine, found = results
    page = (ROOT / "docs" / "coverage.md").read_text().partition("## The sync check")[2]
    for family in FAMILIES:
        cells = re.search(rf"(?m)^\| {re.escape(family)} \|(.*)", page)[1].split("|")
        shares = [f"{found[family, size]['healthy'][-1].verified * 1000 // 1 / 10:g}" for size in SIZES]
        assert [cell.strip() for cell in cells[2 * (engine == "sglang") :][:2]] == shares, family
