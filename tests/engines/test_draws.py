"""`kept_set`, the top log-probs and float32 routers on veRL's own servers, against transformers in float64."""

import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.engines import tiny_moe
from tests.engines.stacks import ENGINES
from tests.launcher import environment, launch
from tests.training import ROLLOUT
from tim_adapters.verl.fields import SETS_FIELD, TOP_FIELD
from tim_plugin import replay_routes
from tim_plugin.cli.demo import as_overrides
from tim_plugin.data.routes import pad_routes
from tim_plugin.data.set_codec import decode_sets, decode_top

pytestmark = pytest.mark.slow

TEMPERATURE, TOP_P, TOP, PROMPT = 0.7, 0.9, 5, 20
# Router logits in the hundreds, which bf16 rounds to about whole numbers.
ROUTER_OFFSET = 192
# What the engine's bf16 does to a probability, or to a sum of them.
TOLERANCE = 0.02
SETTINGS = {
    "+tim_platform": "cpu",
    "+tim": ["moe", "kept-set", "score-centering", "fp32-router"],
    "++tim.score_centering.top_k": TOP,
    "actor_rollout_ref.model.path": "model",
    f"{ROLLOUT}.load_format": "auto",
    f"{ROLLOUT}.temperature": TEMPERATURE,
    f"{ROLLOUT}.top_p": TOP_P,
    f"+{ROLLOUT}.engine_kwargs.sglang.random_seed": 0,
}
# The last two record sets by themselves.
VERSIONS = [
    "sglang",
    *(pytest.param(name, marks=pytest.mark.sweep) for name in ("vllm", "vllm-0.36.0", "sglang-0.5.19")),
]


@pytest.fixture(scope="module", params=VERSIONS)
def served(request, tmp_path_factory):
    """The model in float64, each answer, and a greedy one such as validation asks for."""
    folder, stack = tmp_path_factory.mktemp(request.param), ENGINES[request.param]
    tiny_moe.write_model(folder / "model")
    model = AutoModelForCausalLM.from_pretrained(folder / "model", experts_implementation="eager")
    model.model.embed_tokens.weight.data[:, 0] = 1
    for layer in model.model.layers:
        layer.mlp.gate.weight.data[:, 0] = ROUTER_OFFSET
    model.save_pretrained(folder / "model")
    prompts = torch.randint(2, tiny_moe.VOCABULARY, (6, PROMPT), generator=torch.Generator().manual_seed(0))
    torch.save(prompts.tolist(), folder / "prompts.pt")
    overrides = [each.replace('"', "") for each in as_overrides(stack.settings | SETTINGS)]
    launch([sys.executable, "-m", "tests.engines.programs.draws", *overrides], folder, environment(folder, stack))
    return model.double().requires_grad_(False), *torch.load(folder / "output.pt")


def distributions(model, row):
    """At each sampled token: the whole distribution under the engine's routes, and which tokens the engine kept."""
    ids = torch.tensor(row["ids"])
    with replay_routes(model, pad_routes(row["routes"][: len(ids) - 1], len(ids))[None]):
        probs = (model(ids[None]).logits[0, PROMPT - 1 : -1] / TEMPERATURE).softmax(-1)
    positions, members, whole = decode_sets(row[SETS_FIELD]).members(ids[PROMPT:], tiny_moe.VOCABULARY)
    assert not whole.any()
    return probs, torch.zeros_like(probs, dtype=torch.bool).index_put_((positions, members), torch.tensor(True))


def test_each_set_is_the_nucleus(served):
    model, rows, _ = served
    probs, kept = map(torch.cat, zip(*(distributions(model, row) for row in rows), strict=True))
    mass, least = (probs * kept).sum(-1), probs.where(kept, 1).amin(-1)
    assert (mass > TOP_P - TOLERANCE).all() and (mass - least < TOP_P + TOLERANCE).all()
    assert ((probs * ~kept).amax(-1) < least + TOLERANCE).all()
    likelier = (probs[:, None] * (probs[:, None] > probs[..., None])).sum(-1)
    same = (kept == (likelier < TOP_P)).all(-1)
    print(f"{same.sum()} of {len(same)} sets are float64's")
    assert same.float().mean() > 0.8  # bf16 breaks a few near-ties the other way


def test_log_probs_and_the_top_tokens_are_normalised_over_the_set(served):
    model, rows, _ = served
    errors = []
    for row in rows:
        probs, kept = distributions(model, row)
        truncated = probs * kept / (probs * kept).sum(-1, keepdim=True)
        sampled = truncated.gather(1, torch.tensor(row["ids"][PROMPT:])[:, None])[:, 0]
        errors.append(sampled.log() - torch.tensor(row["log_probs"]))
        ids, values = decode_top(row[TOP_FIELD]).dense()
        assert values.isfinite().sum(-1).equal(kept.sum(-1).clamp(max=TOP))
        for expected in (truncated.gather(1, ids), truncated.topk(ids.shape[1]).values):
            assert ((expected - values.exp()) * values.isfinite()).abs().max() < TOLERANCE
    assert torch.cat(errors).abs().mean() < TOLERANCE  # over the whole vocabulary they would be 0.08 lower


def test_the_routes_are_those_of_float32_logits(served):
    model, rows, _ = served
    logits = torch.stack(
        model(torch.tensor([row["ids"][:-1] for row in rows]), output_router_logits=True).router_logits, 1
    )
    found = torch.cat([row["routes"][: len(row["ids"]) - 1] for row in rows]).sort().values

    def agreement(logits):
        return (logits.topk(tiny_moe.TOP_K).indices.sort().values == found).all(-1).float().mean()

    assert agreement(logits) > 0.9 and agreement(logits.bfloat16()) < 0.6


def test_a_greedy_request_is_still_answered(served):
    model, _, greedy = served
    logits = model(torch.tensor([greedy["ids"]])).logits[0, PROMPT - 1 : -1]
    assert (logits.argmax(-1) == torch.tensor(greedy["ids"][PROMPT:])).float().mean() > 0.8
