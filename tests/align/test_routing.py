import copy
import threading

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText, Qwen3VLMoeConfig

from tests.align.models import assert_identical, gradients, loss_of, random_routes, step, tiny, token_ids
from tim_plugin import TimError, record_routes, replay_routes
from tim_plugin.data.routes import RouteLayout
from tim_plugin.hf.routers import route_layout


@pytest.fixture
def model():
    return tiny(mlp_only_layers=[1], norm_topk_prob=True).train()


def mixture(block, states, experts, weights):
    """Each token through each of its experts, one at a time."""
    rows = []
    for state, ids, shares in zip(states, experts, weights, strict=True):
        total = 0
        for expert, share in zip(ids, shares, strict=True):
            gate, up = (block.experts.gate_up_proj[expert] @ state).chunk(2)
            total = total + share * (block.experts.down_proj[expert] @ (gate * gate.sigmoid() * up))
        rows.append(total)
    return torch.stack(rows)


def qwen3(block, states, experts):
    return mixture(block, states, experts, (states @ block.gate.weight.T).gather(1, experts).softmax(-1))


def deepseek_v2(block, states, experts):
    weights = (states @ block.gate.weight.T).softmax(-1).gather(1, experts) * 2.5
    return mixture(block, states, experts, weights) + block.shared_experts(states)


def deepseek_v3(block, states, experts):
    scores = (states @ block.gate.weight.T).sigmoid().gather(1, experts)
    return mixture(block, states, experts, 2.5 * scores / scores.sum(1, keepdim=True)) + block.shared_experts(states)


@pytest.mark.parametrize(
    ("family", "settings", "formula"),
    [
        ("qwen3_moe", {"mlp_only_layers": [1], "norm_topk_prob": True}, qwen3),
        ("deepseek_v2", {"topk_method": "group_limited_greedy", "routed_scaling_factor": 2.5}, deepseek_v2),
        ("deepseek_v3", {"routed_scaling_factor": 2.5}, deepseek_v3),
        # One group of 8 and top-2: the search within groups looks most like the choice of experts.
        ("deepseek_v3", {"routed_scaling_factor": 2.5, "n_group": 1, "topk_group": 1}, deepseek_v3),
    ],
)
def test_other_routes_match_the_float64_formula(family, settings, formula):
    model, ids = tiny(family, **settings), token_ids()
    layout = route_layout(model)
    routes = random_routes(layout)
    reference = copy.deepcopy(model).double()
    for index, layer in enumerate(layout.moe_layers):
        model.model.layers[layer].mlp.num_experts = 8  # DeepSeek-V2's group limit reads it, but nothing sets it
        block, experts = reference.model.layers[layer].mlp, routes[:, :, index].flatten(0, 1)
        block.forward = lambda x, block=block, experts=experts: formula(block, x.flatten(0, 1), experts).view_as(x)
    with replay_routes(model, routes):
        replayed = step(model, ids)
    torch.testing.assert_close(replayed, step(reference, ids), rtol=1e-3, atol=2e-5, check_dtype=False)
    assert replayed["model.layers.2.mlp.gate.weight"].abs().max() > 1e-4


def test_recorded_routes_are_the_routers_choices(model):
    with record_routes(model) as recorder:
        logits = model(token_ids(), output_router_logits=True).router_logits
    assert recorder.layout == RouteLayout(moe_layers=(0, 2), layers=3, experts=8, top_k=2)
    assert_identical(recorder.routes, torch.stack([each.topk(2).indices for each in logits], 1).view(2, 9, 2, 2))


def test_rows_of_minus_one_route_live_and_are_not_counted(model):
    ids = token_ids()
    with record_routes(model) as own:
        model(ids)
    routes = random_routes(own.layout)
    routes[0] = -1
    with record_routes(model) as used, replay_routes(model, routes) as replay:
        model(ids)
    assert_identical(used.routes, torch.stack([own.routes[0], routes[1]]))
    assert replay.counts[1] == 9 * 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_each_site_counts_once_and_order_is_no_disagreement(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with record_routes(model) as recorder:
        step(model, token_ids())
    routes = recorder.routes.flip(-1)
    for token in (2, 5, 6):  # in the last layer, so that no other site changes
        routes[1, token, 1, 0] = min(set(range(8)) - set(routes[1, token, 1].tolist()))
    with replay_routes(model, routes) as replay:
        step(model, token_ids())
    assert replay.counts.tolist() == [3, 36]
    assert replay.disagreement == 3 / 36


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["inside", "on another thread", "after the context", "inside other routes"])
def test_checkpointing_recomputes_with_the_same_routes(model, reentrant, where):
    ids, layout = token_ids(), route_layout(model)
    with replay_routes(model, random_routes(layout)):
        expected = step(model, ids)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with replay_routes(model, random_routes(layout)):
        logits, loss = loss_of(model, ids)
        if where == "inside":
            loss.backward()
        elif where == "on another thread":
            thread = threading.Thread(target=loss.backward)
            thread.start()
            thread.join()
    if where == "after the context":
        loss.backward()
    elif where == "inside other routes":
        with replay_routes(model, random_routes(layout, seed=9)):
            loss.backward()
    assert_identical({"logits": logits, **gradients(model)}, expected)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("reentrant", [False, True])
def test_one_backward_over_a_live_pass_and_two_replayed_ones(model, reentrant):
    def total():
        loss = loss_of(model, token_ids())[1]
        for tokens in (5, 7):
            with replay_routes(model, random_routes(route_layout(model), tokens=tokens)):
                loss = loss + loss_of(model, token_ids(tokens=tokens))[1]
        loss.backward()
        return gradients(model)

    expected = total()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(total(), expected)


def test_a_failed_backward_does_not_steer_later_passes(model):
    model.gradient_checkpointing_enable()
    expected = step(model, token_ids())
    with replay_routes(model, random_routes(route_layout(model))):
        _, loss = loss_of(model, token_ids())
    with model.model.norm.weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        loss.backward()
    model.zero_grad()
    assert_identical(step(model, token_ids()), expected)


def test_padded_and_packed_batches_match_single_rows(model):
    ids, routes, lengths = token_ids(), random_routes(route_layout(model)), (9, 5)
    single = []
    for row, length in enumerate(lengths):
        with replay_routes(model, routes[row, None, :length]):
            single.append(model(ids[row, None, :length]).logits[0])
    mask = torch.arange(9) < torch.tensor(lengths)[:, None]
    with replay_routes(model, routes.masked_fill(~mask[..., None, None], -1)):
        padded = model(ids, attention_mask=mask).logits[mask]
    with replay_routes(model, routes[mask][None]):
        packed = model(ids[mask][None], position_ids=mask.nonzero()[None, :, 1], use_cache=False).logits[0]
    for logits in (padded, packed):
        torch.testing.assert_close(logits, torch.cat(single), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["gate"]}])
def test_lora_under_autocast_and_checkpointing(model, options):
    model.gradient_checkpointing_enable()
    config = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM", **options)
    model, ids = get_peft_model(model, config), token_ids()
    other = random_routes(route_layout(model))
    with torch.autocast("cpu", torch.bfloat16):
        with record_routes(model) as recorder:
            plain = step(model, ids)
        with replay_routes(model, recorder.routes):
            assert_identical(step(model, ids), plain)
        with replay_routes(model, other), record_routes(model) as used:
            assert not step(model, ids)["logits"].equal(plain["logits"])
    assert_identical(used.routes, other)


def test_a_vision_language_model_with_an_image():
    text = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 16}
    text |= {"num_key_value_heads": 2, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 2, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    torch.manual_seed(0)
    config = Qwen3VLMoeConfig(text_config=text, vision_config=vision, image_token_id=95)
    model, ids = AutoModelForImageTextToText.from_config(config), torch.tensor([[3, 95, 95, 95, 95, 7, 8]])
    image = {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    image["mm_token_type_ids"] = (ids == 95).int()
    with record_routes(model) as recorder:
        plain = step(model, ids, **image)
    with replay_routes(model, recorder.routes):
        assert_identical(step(model, ids, **image), plain)
    with replay_routes(model, random_routes(recorder.layout, 1, 7)):
        assert not step(model, ids, **image)["logits"].equal(plain["logits"])


def test_256_experts_in_uint8():
    model = tiny(num_local_experts=256, num_hidden_layers=1, moe_intermediate_size=4)
    with record_routes(model) as own:
        model(token_ids(1, 2))
    routes = torch.tensor([[[[255, 0]], [[255, 255]]]], dtype=torch.uint8)
    with replay_routes(model, routes), record_routes(model) as used:
        model(token_ids(1, 2))
    assert used.routes[0, :, 0].tolist() == [[255, 0], own.routes[0, 1, 0].tolist()]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda routes: routes[0], "needs"),
        (lambda routes: routes[:, :, :1], "needs"),
        (lambda routes: routes.transpose(0, 1), r"runs on \[2, 9\]"),
        (lambda routes: routes.float(), "integer"),
        (lambda routes: routes * 0, "distinct"),
        (lambda routes: routes + 1, "from 0 to 7"),
        (lambda routes: routes - 1, "all -1"),
    ],
)
def test_bad_routes_are_refused_and_leave_the_model_clean(model, spoil, message):
    with pytest.raises(TimError, match=message), replay_routes(model, spoil(random_routes(route_layout(model)))):
        model(token_ids())
    assert not any("forward" in vars(module) or module._forward_pre_hooks for module in model.modules())


def test_a_dense_model_is_refused_by_name():
    with pytest.raises(TimError, match="routes of qwen3 cannot be replayed"):
        record_routes(tiny("qwen3"))


def test_reading_before_a_forward_pass_is_an_error(model):
    with record_routes(model) as recorder, pytest.raises(TimError, match="no routes were recorded"):
        _ = recorder.routes


def test_a_kernel_that_replaces_the_block_is_noticed(model):
    model.model.layers[2].mlp.forward = lambda states: states
    with pytest.raises(TimError, match=r"skipped model\.layers\.2\.mlp\.gate"), record_routes(model):
        model(token_ids())


def test_a_kernel_that_replaces_the_router_is_noticed(model):
    router = model.model.layers[0].mlp.gate
    router.forward = kernel = lambda states: (None, states[:, :2], states[:, :8].argsort()[:, :2])
    with pytest.raises(TimError, match="0 times"), record_routes(model):
        model(token_ids())
    assert router.forward is kernel
