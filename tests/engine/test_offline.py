from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config

from tim_plugin import TimError, generate, score
from tim_plugin.engine.sampler import Sampling
from tim_plugin.hf import precision

PROMPTS = [[4, 5, 6, 7, 8], [9], [5, 5, 6]] * 4


@pytest.fixture(params=["moe", "gpt2"])
def model(request, tiny_moe):
    if request.param == "moe":
        return AutoModelForCausalLM.from_pretrained(tiny_moe)
    torch.manual_seed(0)  # learned positions, and dropout left on
    config = GPT2Config(vocab_size=11, n_embd=32, n_layer=2, n_head=2, n_positions=16, bos_token_id=1, eos_token_id=1)
    return AutoModelForCausalLM.from_config(config)


def test_cached_batched_decoding_matches_a_plain_forward_pass(model):
    trajectories = generate(model, PROMPTS, max_new_tokens=10, temperature=0.7)
    scores = score(model, trajectories, temperature=0.7)
    assert len({sum(trajectory.mask) for trajectory in trajectories}) > 2  # rows left the batch at different steps
    for prompt, trajectory, scored in zip(PROMPTS, trajectories, scores, strict=True):
        ids = torch.tensor(trajectory.token_ids)
        log_probs = (model.eval()(ids[None]).logits[0].double() / 0.7).log_softmax(-1)
        expected = [0.0] * len(prompt) + [log_probs[i - 1, ids[i]].item() for i in range(len(prompt), len(ids))]
        assert trajectory.token_ids[: len(prompt)] == prompt
        assert 1 not in trajectory.token_ids[:-1]
        assert trajectory.rollout_log_probs == pytest.approx(expected, abs=1e-4)
        assert scored.tolist() == pytest.approx(expected, abs=1e-4)


def test_the_seed_decides_the_samples_and_the_model_is_left_as_it_was(model):
    model.train()
    first, again, other = ([t.token_ids for t in generate(model, PROMPTS, 6, seed=seed)] for seed in (0, 0, 1))
    assert first == again != other
    assert model.training


def test_generation_ends_with_the_context(model):
    model.config.eos_token_id = model.generation_config.eos_token_id = None
    model.config.max_position_embeddings = 8
    assert [len(trajectory) for trajectory in generate(model, PROMPTS[:2], 64)] == [8, 8]


def test_emulated_bf16_agrees_with_the_native_kernels(model, monkeypatch):
    model.bfloat16()
    trajectories = generate(model, PROMPTS, 4)
    monkeypatch.setattr(precision, "has_native_bf16", lambda: True)
    native = torch.cat(score(model, trajectories))
    monkeypatch.setattr(precision, "has_native_bf16", lambda: False)
    torch.testing.assert_close(torch.cat(score(model, trajectories)), native, atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(), [0.15, 0.5, 0.05, 0.3]),
        (Sampling(top_p=0.75), [0, 0.625, 0, 0.375]),
        (Sampling(top_k=3), [0.15 / 0.95, 0.5 / 0.95, 0, 0.3 / 0.95]),
        (Sampling(temperature=0.5, top_k=2), [0, 25 / 34, 0, 9 / 34]),
    ],
)
def test_tokens_are_drawn_with_the_probabilities_reported(sampling, expected):
    logits = torch.tensor([0.15, 0.5, 0.05, 0.3]).log().expand(1000, 4)
    tokens, log_probs = sampling.draw(logits, [index / 1000 for index in range(1000)])
    assert [Counter(tokens)[token] / 1000 for token in range(4)] == pytest.approx(expected, abs=2e-3)
    assert torch.tensor(log_probs).exp().tolist() == pytest.approx([expected[token] for token in tokens], abs=1e-6)


@pytest.mark.parametrize("vocabulary", [512, 1000])
def test_a_large_vocabulary_is_drawn_as_by_one_float64_cdf(vocabulary):
    logits = torch.randn(500, vocabulary, generator=torch.Generator().manual_seed(0)) * 2
    logits[:, :300] = logits[:, -9:] = -torch.inf
    uniforms = [0.0, 1 - 2**-53, *(index / 499 for index in range(1, 499))]
    cdf = logits.double().softmax(-1).cumsum(-1)
    expected = (cdf < (1 - cdf.new_tensor(uniforms)[:, None]) * cdf[:, -1:]).sum(-1)
    tokens, log_probs = Sampling().draw(logits, uniforms)
    assert tokens == expected.tolist()
    assert log_probs == logits.log_softmax(-1).gather(1, expected[:, None])[:, 0].tolist()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("sampling", [Sampling(0), Sampling(), Sampling(0.7, 0.9, 5)])
def test_one_diverged_logit_is_an_error(sampling, value):
    with pytest.raises(TimError, match="NaN or infinite"):
        sampling.draw(torch.arange(40.0).index_fill(0, torch.tensor(17), value)[None], [0.5])


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[]], {}, "prompt is empty"),
        ([[99]], {}, "ids from 99 to 99"),
        (["text"], {}, "lists of token ids"),
        ([[4] * 300], {}, "fills the model's context"),
        ([[4]], {"top_p": 0}, "top_p is 0"),
        ([[4]], {"temperature": -1}, "temperature is -1"),
    ],
)
def test_bad_requests_are_named(tiny_moe, prompts, options, message):
    with pytest.raises(TimError, match=message):
        generate(AutoModelForCausalLM.from_pretrained(tiny_moe), prompts, **options)
