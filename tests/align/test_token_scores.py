"""What a model does to its head's output is learnt from a probe, and has to give the model's own log-probs."""

import pytest
import torch

from tests.align.models import VOCABULARY, gradients, tiny, token_ids
from tim_plugin.align.token_scores import find_logit_scaling, skeleton_logit_scaling, token_scores

KEPT = VOCABULARY - 16


def changing_logits(change):
    model = tiny("llama")
    forward = model.forward

    def changed(*args, **kwargs):
        output = forward(*args, **kwargs)
        output.logits = change(output.logits)
        return output

    model.forward = changed
    return model


def assert_scores_are_the_model_s(model):
    ids = token_ids() % KEPT
    tokens = ids.roll(-1, 1)
    scaling = find_logit_scaling(model, lambda: model(input_ids=ids, use_cache=False))
    assert scaling.vocabulary == KEPT
    expected = model(input_ids=ids, use_cache=False).logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    expected.sum().backward()
    expected_gradients = gradients(model)
    with token_scores(model, tokens, torch.ones(tokens.shape), None, scaling):
        found = model(input_ids=ids, use_cache=False)["log_probs"]
    found.sum().backward()
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(gradients(model), expected_gradients, atol=1e-4, rtol=1e-4)


def test_logits_that_the_model_cuts_off_are_left_out():
    assert_scores_are_the_model_s(changing_logits(lambda logits: 0.5 * logits[..., :KEPT]))


@pytest.mark.parametrize(
    "change",
    [
        lambda logits: logits.index_fill(-1, torch.tensor([50]), -torch.inf),
        lambda logits: logits + torch.linspace(0, 1, VOCABULARY),
        lambda logits: logits.roll(4, -1),
        lambda logits: logits[..., 4:],
        lambda logits: torch.cat([logits, logits[..., :1]], -1),
    ],
    ids=["masked", "biased", "moved", "cut at the start", "lengthened"],
)
def test_any_other_change_is_left_to_the_model(change):
    model = changing_logits(change)
    assert find_logit_scaling(model, lambda: model(input_ids=token_ids())) is None


@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen3_moe", {}), ("granitemoe", {"logits_scaling": 4.0}), ("gemma2", {"final_logit_softcapping": 30.0})],
)
def test_a_skeleton_tells_what_the_model_would(family, settings):
    model = tiny(family, **settings)
    expected = find_logit_scaling(model, lambda: model(input_ids=token_ids()))
    assert expected is not None
    assert skeleton_logit_scaling(model.to("meta")) == expected
