"""Work follows the real tokens, and the number of calls follows neither the experts nor the lengths."""

import pytest
import torch

from tests.exact.models import model_of, requests_for, roll, rollout_log_probs, trainer_log_probs
from tests.fixtures.counted_passes import decoding, exact_backward
from tim_plugin.engine import attention


def test_one_long_row_among_short_ones_costs_only_its_own_keys():
    short = [24] * 63
    alone = decoding([1524]).moved - decoding([24]).moved
    assert decoding([1524, *short]).moved - decoding([24, *short]).moved < 1.2 * alone


def test_rows_of_every_length_are_decoded_in_few_calls_with_little_padding():
    lengths = list(range(1, 32_768, 128))
    groups = attention._alike(lengths)
    assert sorted(place for group in groups for place in group) == list(range(256)) and len(groups) <= 12
    assert sum(len(group) * max(lengths[place] for place in group) for group in groups) < 1.25 * sum(lengths)


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_rows_that_are_decoded_in_groups_get_the_trainers_log_probs(family, monkeypatch):
    monkeypatch.setattr(attention, "_PADDING_KEYS", 0)
    monkeypatch.setattr(attention, "_PADDING_FACTOR", 1.05)
    model = model_of(family, exact=False)
    trajectories, _ = roll(model, requests_for(12, 10), max_step_tokens=48)
    expected = trainer_log_probs(model, trajectories, 1)
    torch.testing.assert_close(rollout_log_probs(trajectories), expected, rtol=0, atol=2e-4)


def test_the_exact_backward_pass_makes_the_same_calls_for_any_experts_and_lengths():
    few, many = exact_backward(4, [70, 70]), exact_backward(128, range(66, 90))
    assert few.calls == many.calls and few.calls["exact outer"] and few.calls["exact attention_gradient"]
    assert not many.reads
