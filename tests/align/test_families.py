"""Every MoE family in transformers, and the table of them in the docs."""

import copy
import inspect
import re
import textwrap
import types
from pathlib import Path

import pytest
import torch

from tests.align.models import assert_identical, moe_families, random_routes, step, tiny, token_ids
from tim_plugin import TimError, record_routes, replay_routes, use_fp32_lm_head
from tim_plugin.align.router import use_fp32_router
from tim_plugin.align.router_hooks import RouterHook
from tim_plugin.hf.routers import find_routers

PAGE = (Path(__file__).parents[2] / "docs" / "support.md").read_text()
SECTION = PAGE.partition("### Routing replay on FSDP")[2].partition("###")[0]
TABLE = {
    family: result
    for result, families in re.findall(r"^\| (replayed|refused)[^|]*\|(.*)\|$", SECTION, re.MULTILINE)
    for family in re.findall(r"`(\w+)`", families)
}
QUICK = {"qwen3_moe", "deepseek_v3", "granitemoe", "gpt_oss", "phimoe"}


def test_the_table_lists_every_family():
    assert len(moe_families()) > 30
    assert set(moe_families()) <= set(TABLE)


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in moe_families()]
)
def test_family(family, monkeypatch):
    model, ids = tiny(family).train(), token_ids()
    if TABLE.get(family) == "refused":
        with pytest.raises(TimError, match=f"routes of {family} cannot be replayed"):
            record_routes(model)
        return

    def seeded_step(model):
        torch.manual_seed(0)  # dropout
        return step(model, ids)

    plain = seeded_step(model)
    with record_routes(model) as recorder:
        assert_identical(seeded_step(model), plain)
    with replay_routes(model, recorder.routes) as replay:
        assert_identical(seeded_step(model), plain)
    assert replay.counts.tolist() == [0, recorder.routes[..., 0].numel()]

    other = random_routes(recorder.layout)
    with replay_routes(model, other) as replay:
        replayed = seeded_step(model)
    assert replay.disagreement > 0.5
    assert not torch.allclose(replayed["logits"], plain["logits"])
    torch.testing.assert_close(replayed, seeded_step(with_forced_topk(model, other)), rtol=1e-4, atol=1e-5)

    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable()
        with replay_routes(model, other):
            torch.testing.assert_close(seeded_step(model), replayed)

    low = tiny(family, torch.bfloat16)
    if family != "ergo":  # whose own head is float32
        use_fp32_lm_head(low)
    logits = low(input_ids=ids, use_cache=False).logits
    assert logits.dtype == torch.float32
    assert not torch.equal(logits, logits.bfloat16().float())

    if family in ("aria_text", "dbrx", "llama4_text"):
        with pytest.raises(TimError, match=f"fp32_router does not work on {family}"):
            use_fp32_router(low)
        return
    use_fp32_router(low)
    scores, choose = [], RouterHook._choose
    monkeypatch.setattr(RouterHook, "_choose", lambda tap, seen, live: scores.append(seen) or choose(tap, seen, live))
    with record_routes(low):
        low(input_ids=ids, use_cache=False).logits.sum().backward()
    assert {each.dtype for each in scores} == {torch.float32}


def with_forced_topk(model, routes):
    """A copy whose routers' source is rewritten to read `routes`: the same result by another mechanism."""
    model = copy.deepcopy(model)
    for router in find_routers(model).routers:
        function = inspect.unwrap(getattr(type(router.module), router.method))
        source = textwrap.dedent(inspect.getsource(function)).replace("super()", "super(type(self), self)")
        source = re.sub(r"torch\.topk\((?!group_scores)", "forced(", source)
        source = re.sub(r"= (\w*logits|\(.*\))\.topk\(", r"= forced(\1, ", source)
        assert "forced(" in source
        experts = routes[:, :, router.index].flatten(0, 1).contiguous()
        scope = dict(function.__globals__)
        scope["forced"] = lambda scores, *_, ids=experts, **__: torch.return_types.topk((scores.gather(1, ids), ids))
        exec(source, scope)
        setattr(router.module, router.method, types.MethodType(scope[router.method], router.module))
    return model
