"""Decoding on a model's own cache, under whichever name the model takes it."""

import sys

import pytest
import torch
from transformers import Olmo2ForCausalLM

from tests.align.models import tiny
from tests.engines.stacks import NEWEST_TRANSFORMERS, Stack
from tests.launcher import environment, launch
from tim_plugin import TimError, generate, score


class TakesCache(Olmo2ForCausalLM):
    """As `ergo` does."""

    def forward(self, cache=None, **inputs):
        inputs.pop("past_key_values", None)
        output = super().forward(past_key_values=cache, **inputs)
        output.cache = output.past_key_values
        return output


class IgnoresCache(Olmo2ForCausalLM):
    def forward(self, input_ids, **_):
        return super().forward(input_ids, use_cache=True)


def assert_decodes_as_it_scores(model):
    trajectories = generate(model.eval(), [[5, 6, 7], [8]], 5)
    for trajectory, scores in zip(trajectories, score(model, trajectories), strict=True):
        torch.testing.assert_close(scores, torch.tensor(trajectory.rollout_log_probs), atol=1e-4, rtol=0)


def test_a_model_that_takes_its_cache_under_another_name_is_given_it():
    assert_decodes_as_it_scores(TakesCache(tiny("olmo2").config))


def test_a_model_that_ignores_its_cache_is_refused():
    with pytest.raises(TimError, match="does not continue from the cache"):
        generate(IgnoresCache(tiny("olmo2").config), [[5, 6, 7]], 5)


@pytest.mark.sweep
def test_inkling_and_ergo_themselves(tmp_path):
    command = [sys.executable, "-m", "tests.engines.programs.newer_models"]
    launch(command, tmp_path, environment(tmp_path, Stack((NEWEST_TRANSFORMERS,), {})))
