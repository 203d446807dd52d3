"""Routing replay on stock kernels. On a GPU the backward pass has a thread of its own, which a CPU cannot show."""

import functools
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from benchmarks.gpu.sheet import Sheet, named
from tests.fixtures.accuracy import BF16_BLOCK, differing, error, randoms
from tests.fixtures.models import build
from tests.fixtures.shapes import SIZES
from tim_plugin import generate, record_routes, replay_routes, score

# bf16 logits of a few units lie 2⁻⁶ apart. A log-prob over the wrong set of tokens is off by more than 1.
_LOG_PROB_GAP = 0.1
# Rounding flips the last expert of a minority of choices. Another token's routes would differ nearly everywhere.
_REROUTED = 0.5
_REPEATS = 5


def _setting(sheet: Sheet) -> tuple[PreTrainedModel, Tensor, Tensor]:
    """The model, a micro-batch, and routes for it that its routers would not pick."""
    sizes = SIZES[sheet.device]
    moe, batch = sizes.moe, (sizes.rows, sizes.length)
    routes = torch.rand(*batch, moe.layers, moe.experts, device=sheet.device).argsort(-1)[..., : moe.top_k]
    return build(moe, sheet.device), torch.randint(moe.vocabulary, batch, device=sheet.device), routes


@torch.no_grad()
def own_routes(sheet: Sheet) -> None:
    model, ids, _ = _setting(sheet)
    with record_routes(model) as recorder:
        plain = model(ids, use_cache=False).logits
    with replay_routes(model, recorder.routes) as replay:
        replayed = model(ids, use_cache=False).logits
    sheet.at_most("logits that change when a model replays its own routes", differing(replayed, plain), 0)
    sheet.holds(
        "every site is counted, and none as rerouted", replay.counts.tolist() == [0, recorder.routes[..., 0].numel()]
    )


def _mixture(block: nn.Module, x: Tensor, router: Tensor, chosen: Tensor) -> Tensor:
    """Qwen3's MoE block in float64, from its definition. The weights are a softmax over the chosen experts."""
    weights, out = (x @ router.T).gather(1, chosen).softmax(-1), torch.zeros_like(x)
    ups, downs = (block.get_parameter(f"experts.{name}_proj").detach() for name in ("gate_up", "down"))
    for expert, (both, down) in enumerate(zip(ups, downs, strict=True)):
        rows, places = (chosen == expert).nonzero(as_tuple=True)
        gate, up = (x[rows] @ both.double().T).chunk(2, -1)
        out = out.index_add(0, rows, (gate * gate.sigmoid() * up) @ down.double().T * weights[rows, places, None])
    return out


def other_routes(sheet: Sheet) -> None:
    model, ids, routes = _setting(sheet)
    block, seen = model.model.layers[-1].mlp, []
    with block.register_forward_hook(lambda _, args, out: seen.extend([args[0], out])), replay_routes(model, routes):
        model.model(ids, use_cache=False)
    x, found = (each.flatten(0, 1) for each in seen)
    router = block.gate.weight.detach().double().requires_grad_()
    truth = _mixture(block, x.detach().double(), router, routes[:, :, -1].flatten(0, 1))
    [upstream] = randoms(found.dtype, sheet.device, found.shape)
    [ours] = torch.autograd.grad(found, block.gate.weight, upstream)
    [expected] = torch.autograd.grad(truth, router, upstream.double())
    sheet.at_most("given routes: error of the last MoE block", error(found, truth), BF16_BLOCK)
    sheet.at_most("given routes: error of its router's gradient", error(ours, expected), BF16_BLOCK)
    sheet.above("control: error of that block on its own routes", error(block(x[None])[0], truth), BF16_BLOCK)


def _router_gradients(model: PreTrainedModel, ids: Tensor, routes: Tensor | None) -> Tensor:
    with nullcontext() if routes is None else replay_routes(model, routes):
        loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    gradients = torch.stack([layer.mlp.gate.weight.grad for layer in model.model.layers])
    model.zero_grad()
    return gradients


def checkpointing(sheet: Sheet) -> None:
    """The backward pass runs after the context has closed. Atomic additions keep two passes from being equal."""
    model, ids, routes = _setting(sheet)
    expected = _router_gradients(model.train(), ids, routes)
    live = error(_router_gradients(model, ids, None), expected)
    sheet.above("control: change in the routers' gradients without replay", live, BF16_BLOCK)
    for reentrant in (False, True):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        change = error(_router_gradients(model, ids, routes), expected)
        sheet.at_most(f"change in the routers' gradients under checkpointing, {reentrant=}", change, BF16_BLOCK)


@torch.no_grad()
def rollout(sheet: Sheet) -> None:
    model, ids, _ = _setting(sheet)
    length, temperature = SIZES[sheet.device].longest, 0.8
    prompts = ids[:, :length].tolist()
    trajectories = generate(model, prompts, length, temperature, 0.9, 50, routing_replay=True, sampling_replay=True)
    reported = torch.tensor([each.rollout_log_probs for each in trajectories])

    def gap(routing_replay: bool) -> float:
        scores = torch.stack(score(model, trajectories, temperature, routing_replay=routing_replay)).cpu()
        return (scores - reported)[:, length:].abs().mean().item()

    sheet.at_most("mean gap of the log-probs, with the engine's routes", gap(True), _LOG_PROB_GAP)
    sheet.measured("mean gap of the log-probs, without them", gap(False))
    with replay_routes(model, torch.stack([torch.as_tensor(each.routes) for each in trajectories])) as replay:
        model(torch.tensor([each.token_ids for each in trajectories], device=sheet.device), use_cache=False)
    sheet.at_most("share of sites at which the trainer would pick other experts", replay.disagreement, _REROUTED)


def cost(sheet: Sheet) -> None:
    (model, ids, _), sizes = _setting(sheet), SIZES[sheet.device]
    prompts = ids.view(sizes.decoding, -1).tolist()
    sample = functools.partial(generate, model, prompts, sizes.longest // 4)
    sheet.time("a rollout", {"stock": sample, "recording": lambda: sample(routing_replay=True)}, _REPEATS)
    with record_routes(model) as recorder, torch.no_grad():
        model(ids, use_cache=False)
    routes = recorder.routes.to(recorder.layout.dtype)  # its own, so that both arms load the experts alike
    model.train().gradient_checkpointing_enable()
    step = functools.partial(_router_gradients, model, ids)
    sheet.time("forward and backward", {"stock": lambda: step(None), "replay": lambda: step(routes)}, _REPEATS)


STEPS = named(own_routes, other_routes, checkpointing, rollout, cost)
