"""Whole runs under top-p on vLLM and SGLang, in single turns and through the proxy, against float64."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from examples.calculator import model as calculator
from examples.calculator import train as calculator_training
from tests import draws, reference
from tests.engines import tiny_moe
from tests.engines.stacks import SGLANG, VLLM
from tests.engines.trainer_stacks import MEGATRON
from tests.runs.expected import distance
from tests.training import ACTOR, CHECKABLE, LEARNING_RATE, ROLLOUT, main_ppo, train
from tim_adapters.verl.fields import SETS_FIELD, TOP_FIELD
from tim_plugin.data.set_codec import decode_sets, decode_top

pytestmark = [pytest.mark.slow, pytest.mark.sweep]
TEMPERATURE = 0.8
SAMPLING = (f"{ROLLOUT}.top_p=0.9", f"{ROLLOUT}.temperature={TEMPERATURE}")
IN_FLOAT32 = (*SAMPLING, *(each for each in CHECKABLE if "quantization" not in each))
CENTRED = "++tim.score_centering.top_k=3"


def check_update(run):
    """One update at θ = old, where PPO with TIS and score centering differ only in the centre."""
    [update], total, tokens = run.updates, 0, 0
    model = AutoModelForCausalLM.from_pretrained(run.folder / "model", experts_implementation="eager").double()
    model.load_state_dict(update["before"])
    for row in update["rows"]:
        ids, prompt = torch.cat([row["prompts"], row["responses"]]), len(row["prompts"])
        logits, sets = model(ids[None]).logits[0] / TEMPERATURE, decode_sets(row[SETS_FIELD])
        for index in row["response_mask"].nonzero()[:, 0].tolist():
            here, top = slice(prompt + index, prompt + index + 1), {}
            if TOP_FIELD in row:
                recorded = decode_top(row[TOP_FIELD])[here]
                top = dict(zip(recorded.tokens.ids.tolist(), recorded.log_probs.tolist(), strict=True))
            assert 0 < len(sets[here].ids) < logits.shape[-1]
            log_prob, term = draws.score(logits[here.start - 1], ids[here.start], sets[here].ids.tolist(), top, {})
            assert row["old_log_probs"][index] == pytest.approx(log_prob.item(), abs=1e-4)
            [[weight]] = reference.tis([[reference.Token(row["rollout_log_probs"][index].item(), log_prob.item())]])
            total, tokens = total - row["advantages"][index] * (weight * log_prob - term), tokens + 1
    (total / tokens).backward()
    torch.optim.SGD(model.parameters(), LEARNING_RATE).step()
    error = distance(update, dict(model.named_parameters()))
    print(f"the update is within {error:.1e} of the reference; k1 {run.metric('tim/k1')}, k3 {run.metric('tim/k3')}")
    assert error < 1e-3


@pytest.mark.parametrize(("stack", "more"), [(VLLM, ()), (SGLANG, (CENTRED,))], ids=["vllm", "sglang-centred"])
def test_single_turns(tmp_path, stack, more):
    tiny_moe.write_model(saved := tmp_path / "saved")
    run = train(tmp_path, saved, "+tim=[tis,kept-set]", *IN_FLOAT32, *more, steps=1, stacks=[stack])
    check_update(run)
    assert "a set is bounded by top_k=256" in run.log


@pytest.mark.parametrize(("stack", "more"), [(VLLM, (CENTRED,)), (SGLANG, ())], ids=["vllm-centred", "sglang"])
def test_an_agent_through_the_proxy(tmp_path, stack, more):
    calculator.write_model(tmp_path / "model")
    calculator.write_dataset(tmp_path / "data.parquet", 8)
    settings = calculator_training.settings(tmp_path, 1)
    run = main_ppo(tmp_path, settings, "+tim=[tis,kept-set,agent]", *IN_FLOAT32, *more, stacks=[stack])
    assert any(not row["response_mask"].all() for row in run.updates[0]["rows"]), "no rollout had a second turn"
    check_update(run)


def test_under_megatron_the_two_sides_agree(tmp_path):
    tiny_moe.write_model(saved := tmp_path / "saved")
    overrides = "+tim=[moe,kept-set,fp32-router]", CENTRED, *SAMPLING, f"{ACTOR}.entropy_coeff=0.01"
    run = train(tmp_path, saved, *overrides, stacks=[VLLM, MEGATRON], watchers=())
    # Over the whole vocabulary, the trainer's log-probs would be 0.08 lower.
    assert max(map(abs, run.metric("tim/k1"))) < 0.01 and max(run.metric("tim/k3")) < 1e-3
    assert min(run.metric("tim/score_centering/norm")) > 0 and run.metric("actor/grad_norm")[0] > 0
