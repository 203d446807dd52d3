"""`auto` raises no rank's peak memory above stock veRL's."""

import pytest

from tests.engines.peak_memory import CASES, STAGES, measure, worst_rank

BOUND = 1.02
# A matrix's sums take 176 bytes however small it is, and a quantised one has two sets. In this case, whose peak is the
# smallest, the second set is 0.7% of it.
BOUNDS = {("FSDP2, MoE, offload, FP8", "sync"): 1.027}
# Without a fused kernel, Megatron's float32 head never builds the logits.
BOUNDS |= {(name, "recompute"): 0.6 for name in CASES if name.startswith("Megatron, dense") and "fused" not in name}
IN_CI = (
    "FSDP1, dense, fused",
    "FSDP2, MoE, offload",
    "Megatron, dense, TP",
    "Megatron, MoE, PP, FP8",
)
GROUPS = [
    pytest.param(IN_CI, id="CI", marks=pytest.mark.slow),
    pytest.param([name for name in CASES if name not in IN_CI], id="the rest", marks=pytest.mark.sweep),
]


def check_plan(name, stock, auto):
    """On the rank with the head, the dry run's figure for one copy of the logits is saved, and not many times that."""
    assert bool(auto["planned"]) == ("fused" not in name)
    if auto["planned"]:
        for stage, most in (("recompute", 7), ("update", 3)):
            copies = (stock["peaks"][stage] - auto["peaks"][stage]) / auto["planned"]
            assert 1 <= copies <= most, (name, stage)


@pytest.mark.parametrize("names", GROUPS)
def test_peaks_are_within_the_bound_with_every_feature_on(tmp_path, names):
    ratios = {}
    for name, arms in measure(tmp_path, names).items():
        check_plan(name, arms["stock"][-1], arms["auto"][-1])
        for rank in arms["auto"]:
            assert "fp32_lm_head" in rank["features"]
            assert ("match_quantization" in rank["features"]) == ("FP8" in name)
            assert bool(rank["sums"].get("replayed_sites")) == ("MoE" in name)
            assert not [key for key in rank["sums"] if key.startswith("fallback/")]
        for stage in STAGES:
            stock, auto = worst_rank(arms, stage)
            ratios[name, stage] = auto / stock
    assert {key: ratio for key, ratio in ratios.items() if ratio > BOUNDS.get(key, BOUND)} == {}
