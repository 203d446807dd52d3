"""On clean input, our weights and masks are veRL's own, through the very overrides that a conflict advises."""

import re

import pytest
import torch
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_rejection_mask

from tests.adapters.verl.configs import composed
from tests.batches import random_batch
from tim_adapters.verl.launch import prepare
from tim_plugin import TimError, correct

SETTINGS = [
    *({"rollout_is": level, "rollout_is_threshold": t} for level in ("token", "sequence") for t in (1.2, "0.8_1.5")),
    *(
        {"rollout_rs": f"seq_{r}_{k}", "rollout_rs_threshold": 0.03}
        for r in ("mean", "sum", "max")
        for k in ("k2", "k3")
    ),
    {"rollout_rs": "seq_mean_k1", "rollout_rs_threshold": 1.05},
    {"rollout_rs": "seq_sum_k1", "rollout_rs_threshold": "0.8_1.25"},
]


@pytest.mark.filterwarnings("ignore::tim_plugin.TimWarning")
@pytest.mark.parametrize("theirs", SETTINGS, ids=lambda theirs: "-".join(map(str, theirs.values())))
def test_the_advised_override_gives_verls_weights(theirs):
    recipe = "+tim=tis" if "rollout_is" in theirs else "+tim=srs-k3-corr-ratio"
    with pytest.raises(TimError, match="would correct twice") as error:
        prepare(composed(recipe, *(f"algorithm.rollout_correction.{key}={value!r}" for key, value in theirs.items())))
    config = prepare(composed(recipe, *re.findall(r"\+\+tim\S+", str(error.value))))

    batch = random_batch(0, rows=64)
    mask = batch["mask"].long()
    weights, kept, _ = compute_rollout_correction_and_rejection_mask(
        batch["old_log_probs"], batch["rollout_log_probs"], mask, **theirs
    )
    expected = kept * (weights.batch["rollout_is_weights"] if weights else 1.0)
    assert expected.any() and not torch.equal(expected, mask.float())
    torch.testing.assert_close(correct(config, **batch).weights, expected)
