"""Trained hybrids and gpt-oss in the real engines, over long rows, chunked prefill, prefix hits and preemption."""

import functools
import sys
from dataclasses import dataclass, field, replace

import pytest
import torch
import transformers

from tests.engines import test_exact_runs as runs
from tests.engines import trained
from tests.engines.events import events
from tests.engines.exact import STOCK, serve
from tests.engines.stacks import ENGINES, TWO_CORES, VISION, Stack
from tests.launcher import environment, launch
from tests.training import ROLLOUT, train
from tim_plugin import generate, make_exact, score
from tim_plugin.engine.selftest import check_trainer
from tim_plugin.hf.loading import load_model

pytestmark = [pytest.mark.slow, pytest.mark.sweep]

PROMPT, SHARED, ANSWER = 2000, 1800, 200
_TEXTS = trained.texts(4, PROMPT, seed=1000).tolist()
PROMPTS = [_TEXTS[0][:SHARED] + text[SHARED:] for text in _TEXTS]
_VLLM, _SGLANG = f"+{ROLLOUT}.engine_kwargs.vllm", f"+{ROLLOUT}.engine_kwargs.sglang"
LONG = {"data.max_prompt_length": PROMPT, "data.max_response_length": ANSWER, f"{ROLLOUT}.max_model_len": 2304}
SHARDED = {f"{ROLLOUT}.tensor_model_parallel_size": 2}
FAMILIES = Stack(("families",), {})  # what vLLM's own models import
STEPS = Stack((), {}, {"TIM_TEST_SERVED_STEPS": "1"})


@dataclass
class Case:
    engine: str
    family: str
    settings: dict = field(default_factory=dict)
    extras: tuple[Stack, ...] = ()
    program: str = "exact_rollout"
    preempts: bool = True

    @property
    def tight_cache(self):
        """It holds the prompts, and not all of their answers."""
        if self.engine.startswith("vllm"):
            return {f"{_VLLM}.num_gpu_blocks_override": 108 if self.family == "gpt_oss" else 46}
        tokens = {f"{_SGLANG}.max_total_tokens": 3072, f"{_SGLANG}.schedule_conservativeness": 0.01}
        return tokens | {f"{_SGLANG}.max_mamba_cache_size": 64}


SHOWN = {
    f"{engine}-{family}": Case(engine, family)
    for engine in ("vllm", "sglang")
    for family in ("qwen3_5", "qwen3_5_moe", "gpt_oss")
}
CASES = SHOWN | {
    "vllm-qwen3_next-sharded": Case("vllm", "qwen3_next", SHARDED),
    "sglang-qwen3_5_moe-sharded": Case("sglang", "qwen3_5_moe", SHARDED, (TWO_CORES,)),
    "vllm-0.36.0-qwen3_5": Case("vllm-0.36.0", "qwen3_5"),
    "sglang-0.5.12-qwen3_5": Case("sglang-0.5.12", "qwen3_5"),
    "sglang-0.5.19-qwen3_next": Case("sglang-0.5.19", "qwen3_next"),
    "sglang-1.0.1-qwen3_5": Case("sglang-1.0.1", "qwen3_5", program="exact_sglang_alone", preempts=False),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def of(family):
        folder = tmp_path_factory.mktemp(family)
        loss = trained.write_trained(folder, family)
        print(f"{family} is trained to a loss of {loss:.2f}")
        assert loss < 2.1
        return folder

    return of


def start(folder, model, case, settings):
    (folder / "model").symlink_to(model)
    stacks = (ENGINES[case.engine], STEPS, *case.extras)
    served = serve(folder, PROMPTS, stacks, LONG | case.tight_cache | case.settings | settings, case.program)
    [architecture] = transformers.AutoConfig.from_pretrained(model).architectures  # as veRL does, with the tower
    served.model = getattr(transformers, architecture).from_pretrained(model, dtype=torch.bfloat16)
    make_exact(served.model)
    return served


@pytest.mark.parametrize("name", CASES)
def test_no_log_prob_differs(tmp_path, checkpoint, name):
    served = start(tmp_path, checkpoint(CASES[name].family), CASES[name], {})
    count, total = served.differing()
    requests = len(served.found["rows"])
    steps = events(tmp_path, "step")
    ranks = steps[0]["ranks"]
    starts = sum(
        step["ids"][place : place + 8] == PROMPTS[0][:8]
        for step in steps
        for place, position in enumerate(step["positions"])
        if position == 0
    )
    answer_tokens = sum(position >= PROMPT for step in steps for position in step["positions"])
    recomputed = answer_tokens // ranks - total
    print(f"{name}: {count} of {total} differ; {starts // ranks} of {requests} starts; {recomputed} tokens recomputed")
    assert (count, total) == (0, requests * ANSWER)
    assert max(len(step["ids"]) for step in steps) < PROMPT / 4  # chunked prefill
    assert 0 < starts < requests * ranks  # prefix hits
    # vLLM may preempt where a block ends, and then finds all of the request in its prefix cache.
    assert recomputed > 0 or events(tmp_path, "preemption") or not CASES[name].preempts

    result = served.sync_check()
    assert result.faults == []
    assert result.verified == 1, result.unchecked
    if evidence := served.found.get("evidence"):
        assert len(evidence.trace.rows) > 20
        check_trainer(served.model, evidence, mask=served.mask)


@pytest.mark.parametrize("name", [name for name, case in SHOWN.items() if case.family != "gpt_oss"])
def test_the_stock_model_differs(tmp_path, checkpoint, name):
    """The engine's own model, with tests/shims in place of its compiled kernels."""
    case = replace(SHOWN[name], extras=(FAMILIES,))
    text_only = {f"{_VLLM}.language_model_only": True, f"{_SGLANG}.enable_multimodal": False}
    count, total = start(tmp_path, checkpoint(case.family), case, STOCK | text_only).differing()
    print(f"{name}: {count} of {total} differ")
    assert count > total / 2


def test_stock_gpt_oss_differs_in_transformers(checkpoint):
    """Neither engine's own gpt-oss starts on the tests' CPU stacks, so this control decodes on transformers' cache."""
    model = load_model(checkpoint("gpt_oss"), torch.bfloat16)
    [trajectory] = generate(model, PROMPTS[:1], ANSWER)
    make_exact(model)  # the same trainer as the other controls have
    [scores] = score(model, [trajectory])
    count = int((scores != torch.tensor(trajectory.rollout_log_probs)).sum())
    print(f"gpt_oss: {count} of {sum(trajectory.mask)} differ")
    assert count > ANSWER / 2


@pytest.mark.parametrize(("engine", "family"), [("vllm", "qwen3_5_moe"), ("sglang", "qwen3_5"), ("tim", "qwen3_5")])
def test_a_published_hybrid_trains_through_main_ppo(tmp_path, engine, family):
    command = [sys.executable, "-m", "tests.engines.trained", tmp_path / "saved", family]
    launch(command, tmp_path, environment(tmp_path, VISION))
    stacks = [*runs.GPU_LIKE.get(engine, ()), VISION, TWO_CORES]
    overrides = {
        "vllm": runs.TWO_RANKS,
        "sglang": (*runs.TWO_RANKS, f"+{_SGLANG}.disable_overlap_schedule=true", f"{_SGLANG}.max_mamba_cache_size=256"),
        "tim": (),
    }
    settings = runs.LEARNING | {"data.max_prompt_length": 64, "data.max_response_length": 64}
    options = {"steps": 3, "settings": settings, "stacks": stacks, "watchers": []}
    run = train(tmp_path, tmp_path / "saved", runs.EXACT, *overrides[engine], **options)
    runs.assert_on_policy_and_exact(run, "the built-in engine" if engine == "tim" else engine)
    assert set(run.metric("tim/guard/sync_verified_ratio")) == {1}
    if engine != "tim":
        assert "replayed" in {event["kind"] for event in events(tmp_path, "forward")}
