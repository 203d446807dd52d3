import math
import subprocess
import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.batches import from_ratios, quietly, random_batch
from tim_plugin import TimError

ALL = {"tis": {"lower": 0.5}, "sequence_rejection": {"threshold": 0.1}, "m2po": {}, "opsm": {}}


def test_results_are_detached_and_inputs_untouched():
    batch = random_batch(0)
    batch["log_probs"].requires_grad_()
    batch["old_log_probs"].requires_grad_()
    before = {name: values.clone() for name, values in batch.items()}
    result = quietly(batch, ALL)
    assert (result.weights.dtype, result.keep.dtype) == (torch.float32, torch.bool)
    assert not result.weights.requires_grad and not result.old_log_probs.requires_grad
    assert torch.equal(result.old_log_probs, batch["old_log_probs"])
    assert all(torch.equal(before[name], batch[name]) for name in batch)


def test_one_transfer_from_the_device():
    """A meta tensor has no values, so any other read, or any shape that depends on values, would raise."""

    class CountReads(TorchFunctionMode):
        reads = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.tolist:
                self.reads += 1
                return [0.0] * len(args[0])
            return func(*args, **(kwargs or {}))

    batch = {name: values.to("meta") for name, values in random_batch(0).items()}
    with CountReads() as counter:
        assert "tim/k3" in quietly(batch, ALL).metrics
    assert counter.reads == 1


def test_the_kept_denominator_ignores_drops_that_need_the_policy():
    batch = from_ratios([[1.0, 1.0], [0.9, 9.0], [9.0, 9.0], [1.0, 1.0]])
    batch |= {"log_probs": batch["old_log_probs"] - 1, "advantages": torch.tensor([[1.0], [1.0], [1.0], [-1.0]])}
    corrections = {"tis": {"action": "mask"}, "opsm": {}}
    kept = quietly(batch, corrections, denominator="kept")
    assert kept.keep.sum(-1).tolist() == [2, 1, 0, 0]
    assert (kept.loss_scale("tokens"), kept.loss_scale("sequences")) == (8 / 5, 4 / 3)
    assert quietly(batch, corrections).loss_scale() == 1


def test_bypass_with_nothing_to_compare_reports_no_mismatch_and_a_finite_anchor():
    rollout = torch.tensor([[-1.0, math.nan]])
    result = quietly({"rollout_log_probs": rollout, "mask": torch.ones(1, 2)}, bypass=True)
    assert result.old_log_probs.tolist() == [[-1.0, 0.0]]
    assert result.weights.tolist() == [[1.0, 0.0]]
    assert "tim/k3" not in result.metrics


def test_a_batch_with_no_sampled_token_has_finite_metrics():
    result = quietly(random_batch(0) | {"mask": torch.zeros(6, 12)}, ALL, denominator="kept")
    assert set(result.metrics.values()) == {0.0}
    assert result.loss_scale() == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"old_log_probs": torch.zeros(6, 11)}, r"old_log_probs is shaped \[6, 11\], but mask is \[6, 12\]"),
        ({"mask": torch.ones(12)}, r"mask is shaped \[12\]; expected \[batch, tokens\]"),
        ({"rollout_log_probs": [[-1.0]]}, "rollout_log_probs is a list"),
        ({"rollout_log_probs": torch.zeros(6, 12, dtype=torch.long)}, "expected floating point"),
        ({"old_log_probs": None}, "only bypass works without it"),
        ({"log_probs": None}, "opsm needs the policy"),
        ({"advantages": torch.full((6, 12), math.nan)}, "advantages is NaN"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(TimError, match=message):
        quietly(random_batch(0) | change, ALL)


def test_the_package_imports_no_framework():
    others = {"verl", "ray", "transformers", "hydra", "omegaconf", "yaml", "wrapt"}
    code = f"import sys, tim_plugin; print(sorted({others} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
