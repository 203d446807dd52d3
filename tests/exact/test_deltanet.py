import pytest
import torch

from benchmarks.gpu.accuracy import errors, randoms
from benchmarks.gpu.parts.odd_sizes import stepwise_delta_rule
from tests.align.models import token_ids
from tests.exact.models import HYBRIDS, model_of, with_vision_tower
from tim_plugin import TimError, make_exact
from tim_plugin.exact.recurrence import Heads, Segments, States, convolve, delta_rule


@pytest.mark.parametrize("family", HYBRIDS)
@torch.no_grad()
def test_padding_packing_and_transformers_own_cache_change_no_bit(family):
    model = model_of(family, torch.bfloat16)
    ids = token_ids(2, 30)
    alone = torch.cat([model(row[None], use_cache=False).logits for row in ids])
    packed = model(ids.view(1, -1), position_ids=torch.arange(60)[None] % 30, use_cache=False).logits
    assert torch.equal(packed.view_as(alone), alone)

    real = torch.ones(2, 35, dtype=torch.bool)
    real[0, :5] = real[1, 8:10] = real[1, -3:] = False
    inputs = {"attention_mask": real, "position_ids": real.cumsum(1) - 1, "use_cache": False}
    padded = model(torch.zeros_like(real, dtype=torch.long).masked_scatter(real, ids), **inputs).logits
    assert torch.equal(padded[real].view_as(alone), alone)

    first = model(ids[:, :2], use_cache=True)
    cache = first.past_key_values
    later = [model(part, past_key_values=cache).logits for part in ids[:, 2:].split([1, 26, 1], 1)]
    assert torch.equal(torch.cat([first.logits, *later], 1), alone)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_a_checkpoint_with_a_vision_tower_is_exact_on_text_and_refuses_images(family):
    model = with_vision_tower(family)
    image = {"hidden_states": torch.randn(16, 24), "grid_thw": torch.tensor([[1, 4, 4]])}
    features = model.model.visual(**image).pooler_output
    make_exact(model)
    ids = token_ids(2, 30)
    assert torch.equal(model(ids).logits, model_of(f"{family}_text")(ids).logits)
    with pytest.raises(TimError, match="text only"):
        model(ids, pixel_values=image["hidden_states"], image_grid_thw=image["grid_thw"])

    seen = []  # veRL's forward runs the tower on a blank image
    model.lm_head.register_forward_pre_hook(lambda *_: seen.append(model.model.visual(**image).pooler_output))
    model(ids)
    assert torch.equal(seen[0], features)


def test_what_the_state_cannot_follow_is_refused():
    model = model_of("qwen3_5_text")
    with pytest.raises(TimError, match="beam search"):
        model.generate(token_ids(), max_new_tokens=3, num_beams=2)
    cache = model(token_ids(), use_cache=True).past_key_values
    with pytest.raises(TimError, match="no gradient through a cached"):
        model(token_ids(), past_key_values=cache).logits.sum().backward()
    states = States([Segments.whole(torch.tensor([0, 2]))], torch.zeros(1, 3, 5, dtype=torch.bfloat16))
    with pytest.raises(TimError, match=r"float32 states shaped \[3, 5\]"):
        convolve(torch.ones(2, 5), torch.ones(5, 4), states)


def test_the_decays_gradient_does_not_drift_over_a_long_sequence():
    tokens = 4000
    heads = Heads(1, 1, 8, 8)
    states = States([Segments.whole(torch.tensor([0, tokens]))])
    qkv, a, b = randoms(torch.float32, "cpu", (tokens, 24), (tokens, 1), (tokens, 1))

    def inputs(a_log):
        return [tensor.to(a_log.dtype) for tensor in (qkv, a, b, a_log, torch.ones(1))]

    _, gradient = errors(
        lambda a_log: delta_rule(heads, states, *inputs(a_log)),
        lambda a_log: stepwise_delta_rule(heads, *inputs(a_log)),
        [torch.ones(1)],
    )
    assert gradient < 5e-3  # one running sum over the whole sequence is off by 9 %
