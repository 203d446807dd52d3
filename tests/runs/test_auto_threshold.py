"""`threshold: auto` in the forward pass, where each rank sees only its own micro-batches."""

from statistics import fmean

import pytest

from tests import reference
from tests.training import ACTOR, CHECKABLE, captures, train

pytestmark = [pytest.mark.slow, pytest.mark.sweep]


def test_every_rank_judges_by_the_level_of_the_whole_earlier_batch(tmp_path, tiny_moe):
    """Under bypass θ / old is the 4-bit engine's mismatch, which is far above where the threshold starts."""
    ranks = "trainer.n_gpus_per_node=2", f"{ACTOR}.ppo_micro_batch_size_per_gpu=2"
    recipe = "+tim=[bypass,srs-k3-ppo-ratio]", "++tim.capture.dir=captures"
    run = train(tmp_path, tiny_moe, *recipe, *CHECKABLE, *ranks, watchers=())
    rows = []
    for record in captures(tmp_path / "captures"):
        pairs = zip(record["rollout_log_probs"], record["trainer_log_probs"], strict=True)
        if record["step"] == 1:
            rows.append([reference.ESTIMATORS["k3"](theta - old) for old, theta in pairs if old is not None])
    level = reference.row_level([(list(map(fmean, rows)), list(map(len, rows)))], floor=0.001)
    assert level > 0.002
    assert run.metric("tim/sequence_rejection/auto_threshold") == pytest.approx([0.005, 5 * level], rel=1e-3)
    assert 0 < run.metric("tim/rejected_sequence_ratio")[0] <= 0.2
