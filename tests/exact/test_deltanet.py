import functools
import itertools

import pytest
import torch

from tests.align.models import token_ids
from tests.engine.test_graphs import Operations
from tests.exact.models import HYBRIDS, model_of, requests_for, roll, with_vision_tower
from tests.fixtures.accuracy import errors, randoms
from tests.fixtures.kernel_checks import stepwise_delta_rule
from tim_plugin import TimError, make_exact, self_test
from tim_plugin.engine.scheduler import Scheduler
from tim_plugin.engine.selftest import check_trainer, enable_graphs
from tim_plugin.exact.deltanet import delta_nets, state_shapes
from tim_plugin.exact.recurrence import Heads, Segments, States, convolve, delta_rule
from tim_plugin.serve.model import Uncached
from tim_plugin.serve.step import run_step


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
    check_trainer(model, self_test(model, stages=["cpu"] * 2))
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
    states = States(Segments.whole(torch.tensor([0, 2])), torch.zeros(1, 3, 5, dtype=torch.bfloat16))
    with pytest.raises(TimError, match=r"float32 states shaped \[3, 5\]"):
        convolve(torch.ones(2, 5), torch.ones(5, 4), states)


def test_the_decays_gradient_does_not_drift_over_a_long_sequence():
    tokens = 4000
    heads = Heads(1, 1, 8, 8)
    states = States(Segments.whole(torch.tensor([0, tokens])))
    qkv, a, b = randoms(torch.float32, "cpu", (tokens, 24), (tokens, 1), (tokens, 1))

    def inputs(a_log):
        return [tensor.to(a_log.dtype) for tensor in (qkv, a, b, a_log, torch.ones(1))]

    _, gradient = errors(
        lambda a_log: delta_rule(heads, states, *inputs(a_log)),
        lambda a_log: stepwise_delta_rule(heads, *inputs(a_log)),
        [torch.ones(1)],
    )
    assert gradient < 5e-3  # one running sum over the whole sequence is off by 9 %


def test_after_a_failed_step_no_token_enters_a_state_twice():
    model = model_of("qwen3_next")
    expected, _ = roll(model, requests_for(4, 8))
    scheduler = Scheduler(model)
    requests = requests_for(4, 8)
    for request in requests:
        scheduler.add(request)
    scheduler.step()
    with model.model.layers[1].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        scheduler.step()
    scheduler.run([])
    assert [request.trajectory() for request in requests] == expected
    assert not enable_graphs(scheduler, self_test(model))  # a graph is checked by running its step again


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
@torch.no_grad()
def test_a_decode_step_has_static_shapes_never_waits_and_spares_other_states(family, monkeypatch):
    model = model_of(family)
    pools = {layer: [torch.ones(4, *shape) for shape in state_shapes(layer)] for layer in delta_nets(model)}
    monkeypatch.setattr(torch.Tensor, "tolist", lambda _: pytest.fail("read back"))
    traces = []
    # Padding is a negative row in SGLang, and a sequence without tokens in vLLM.
    for inputs in ([[0, 1, 2, 3], [2, 0, -1], [7, 0, 0]], [[0, 1, 1, 1], [0, 3, 3], [1, 0, 0]]):
        offsets, rows, positions = map(torch.tensor, inputs)
        with Operations() as operations:
            step = Uncached()
            step.states = functools.partial(_states, pools, Segments.of_step(offsets, rows, positions))
            run_step(model, step, positions + 5, positions)
        traces.append(operations.seen)
    assert traces[0] == traces[1]
    waits = ("_local_scalar_dense", "nonzero", "masked_select", "lift_fresh")
    assert not [name for name, _ in traces[0] if any(wait in name for wait in waits)]
    for states in itertools.chain(*pools.values()):
        assert [bool((row == 1).all()) for row in states] == [False, True, False, True]


def _states(pools, segments, layer):
    return States(segments, *pools[layer])
