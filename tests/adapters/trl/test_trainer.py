"""tests/engines/test_trl.py runs these, with TRL on the path."""

import copy
from types import SimpleNamespace

import pytest
import torch
import trl
from transformers import AutoModelForCausalLM
from trl import GRPOConfig
from trl.trainer.utils import add_fused_lm_head

from tests.adapters.trl.expected import ROWS, check_step, reward
from tests.adapters.trl.grpo import train
from tests.align.models import tiny
from tests.fixtures.traffic import count
from tests.training import captures
from tim_adapters.trl import GRPOTrainer
from tim_adapters.trl.head import use_fp32_head
from tim_plugin import TimError, use_fp32_lm_head
from tim_plugin.data.record import read_record, record_files

REJECTION, OPSM = {"sequence_rejection": {"threshold": 0.02}}, {"opsm": {"delta": 0.01}}


@pytest.mark.parametrize(
    "recipes, corrections, options",
    [
        (["tis", {"corrections": REJECTION, "denominator": "kept"}], {"tis": {}} | REJECTION, {"kept": True}),
        (["m2po", {"corrections": OPSM}], {"m2po": {}} | OPSM, {}),
        (["bypass", {"corrections": OPSM}], OPSM, {"bypass": True}),
    ],
)
def test_the_update_equals_one_computed_independently(tmp_path, tiny_moe, recipes, corrections, options):
    trainer = train(tmp_path, tiny_moe, [*recipes, {"capture": {"dir": str(tmp_path / "captures")}}])
    logged = trainer.state.log_history[0]
    expected = check_step(tmp_path, tiny_moe, trainer.model.state_dict(), logged, corrections, **options)
    assert 0 < expected["tim/dropped_token_ratio"] < 1
    records = captures(tmp_path / "captures")
    gaps = [t - r for x in records for r, t in zip(x["rollout_log_probs"], x["trainer_log_probs"], strict=True) if r]
    assert len(records) == ROWS and max(map(abs, gaps)) == pytest.approx(logged["tim/abs_diff_max"], rel=1e-4)


def test_monitoring_changes_no_weight_even_with_trl_s_own_mask_and_several_updates(tmp_path, tiny_moe):
    options = {"max_steps": 4, "num_iterations": 2, "off_policy_mask_threshold": 0.01, "beta": 0.1}
    stock, monitored = (train(tmp_path, tiny_moe, tim, **options) for tim in (None, "monitor"))
    torch.testing.assert_close(monitored.model.state_dict(), stock.model.state_dict(), rtol=0, atol=0)
    assert ["tim/k3" in row for row in monitored.state.log_history[:4]] == [False, True] * 2
    assert monitored.state.log_history[1]["tim/ppo_k3"] > 0
    assert not any(name.startswith("tim/") for name in stock.state.log_history[1])


def test_the_float32_head_multiplies_the_rounded_weight(tiny_moe):
    model = AutoModelForCausalLM.from_pretrained(tiny_moe)
    model.lm_head.weight.data *= 8
    plain, ids = copy.deepcopy(model), torch.tensor([[4, 5, 6, 7, 8, 9, 10, 4]])
    add_fused_lm_head(model, temperature=0.5)
    use_fp32_head(model), use_fp32_lm_head(plain)
    with torch.autocast("cpu", torch.bfloat16):
        got = model(input_ids=ids, labels=ids, fused_lm_head=True).log_probs[0]
        logits = plain(ids).logits[0, :-1]
    expected = (logits / 0.5).log_softmax(-1)[range(7), ids[0, 1:]]
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
    (got.sum() + expected.sum()).backward()
    torch.testing.assert_close(model.lm_head.weight.grad, plain.lm_head.weight.grad, atol=0.05, rtol=0.02)


@pytest.mark.parametrize("truncated", [False, True])
def test_in_float32_the_head_gives_what_trl_s_own_does(truncated):
    ours, ids = tiny("gemma2", final_logit_softcapping=3.0), torch.tensor([[4, 5, 6, 7, 8], [9, 10, 4, 5, 6]])
    theirs, inputs = copy.deepcopy(ours), {"input_ids": ids, "labels": ids.masked_fill(ids == 5, -100)}
    if truncated:  # the set of token 7 lacks it, where only TRL's value is meaningful and not its gradient
        inputs["support_ids"] = torch.stack([ids.masked_fill(ids == 7, 30), ids + 11, torch.full_like(ids, -1)], -1)
    found = []
    for model in (ours, theirs):
        add_fused_lm_head(model, temperature=0.7, outputs=("log_probs", "entropy"))
        if model is ours:
            use_fp32_head(model)
        output = model(**inputs, fused_lm_head=True)
        (output.log_probs[ids[:, 1:] != 7].sum() + 0.3 * output.entropy.sum()).backward()
        found.append((output.log_probs, output.entropy, [each.grad for each in model.parameters()]))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(trl.__version__.startswith("1.20."), reason="it scores a padded head whole")
def test_a_head_that_is_padded_beyond_the_vocabulary_is_scored_as_trl_scores_it():
    ours = tiny("qwen3", unpadded_vocab_size=16)
    theirs, padded = copy.deepcopy(ours), copy.deepcopy(ours)
    del padded.config.unpadded_vocab_size
    ids, found = torch.tensor([[4, 5, 6, 7, 8]]), []
    for model in (ours, theirs, padded):
        add_fused_lm_head(model, outputs=("log_probs", "entropy"))
        if model is ours:
            use_fp32_head(model)
        output = model(input_ids=ids, labels=ids, fused_lm_head=True)
        output.log_probs.sum().backward()
        found.append((output.log_probs, output.entropy, model.lm_head.weight.grad))
    torch.testing.assert_close(found[0], found[1], atol=1e-4, rtol=1e-4)
    assert (found[0][0] - found[2][0]).min() > 0.1


def test_an_automatic_threshold_in_the_forward_pass_follows_the_run(tmp_path, tiny_moe):
    """Under bypass θ / old is the 4-bit engine's mismatch, which is far above where the threshold starts."""
    history = train(tmp_path, tiny_moe, ["bypass", "srs-k3-ppo-ratio"], max_steps=2).state.log_history
    first, second = (logged["tim/sequence_rejection/auto_threshold"] for logged in history[:2])
    assert first == pytest.approx(0.005)
    assert second > 2 * first
    assert 0 < history[0]["tim/rejected_sequence_ratio"] <= 0.2


@pytest.mark.parametrize(("tim", "warns"), [("tis", True), (["tis", {"sampling_replay": False}], False), ({}, False)])
def test_a_correction_that_may_act_on_the_bias_of_top_p_says_so(tmp_path, tiny_moe, capsys, tim, warns):
    train(tmp_path, tiny_moe, tim, top_p=0.9)
    assert ("biases the ratio" in capsys.readouterr().err) == warns


def test_off_the_cpu_the_head_multiplies_bf16_alone():
    model = tiny("qwen3", torch.bfloat16, vocab_size=151_936, num_hidden_layers=0).to("meta")
    ids = torch.zeros(1, 513, dtype=torch.long, device="meta")
    states = torch.empty(1, 513, model.config.hidden_size, dtype=torch.bfloat16, device="meta", requires_grad=True)
    model.model.forward = lambda **_: SimpleNamespace(last_hidden_state=states)
    add_fused_lm_head(model, outputs=("log_probs", "entropy"))
    use_fp32_head(model)
    traffic = count(lambda: model(input_ids=ids, labels=ids, fused_lm_head=True).log_probs.sum().backward())
    assert traffic.flops == {torch.bfloat16: pytest.approx(4 * 2 * 512 * model.lm_head.weight.numel(), rel=1e-4)}


def test_a_head_that_is_bypassed_or_asked_for_more_ends_the_run():
    model, ids = tiny("qwen3"), torch.tensor([[4, 5, 6]])
    add_fused_lm_head(model, outputs=("log_probs", "is_top1"))
    use_fp32_head(model)
    with pytest.raises(TimError, match="is_top1"):
        model(input_ids=ids, labels=ids, fused_lm_head=True)
    use_fp32_head(plain := tiny("qwen3"))
    with pytest.raises(TimError, match="did not come from TRL's fused head"):
        plain(input_ids=ids, labels=ids, fused_lm_head=True)


def test_a_step_with_the_float32_head_and_a_reference_policy(tmp_path, tiny_moe):
    stock, ours = (train(tmp_path, tiny_moe, {"fp32_lm_head": on}, beta=0.1) for on in (False, True))
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict(), atol=1e-5, rtol=0)
    assert ours.state.log_history[0]["entropy"] == pytest.approx(stock.state.log_history[0]["entropy"], rel=1e-5)


@pytest.mark.parametrize(
    "tim, options, message",
    [
        ("moe", {"use_vllm": True}, "routing_replay is not supported in TRL"),
        ("tis", {}, "use_vllm=True or a rollout_func"),
        ("opsm", {"use_vllm": True, "off_policy_mask_threshold": 0.1}, "would both mask"),
        ("dense", {"use_vllm": True, "vllm_mode": "server"}, "a vLLM server"),
    ],
)
def test_what_trl_cannot_support_is_refused_before_the_model_loads(tmp_path, tim, options, message):
    with pytest.raises(TimError, match=message):
        GRPOTrainer("missing", reward, GRPOConfig(str(tmp_path), use_cpu=True, **options), tim=tim)


def test_the_guard_sees_an_engine_that_lags_and_saves_the_batch_apart_from_the_captures(tmp_path, tiny_moe):
    tim = {"guard": "stop", "capture": {"dir": str(tmp_path / "captures")}}
    with pytest.raises(TimError, match="found an anomaly"):
        train(tmp_path, tiny_moe, tim, frozen=True, max_steps=6, learning_rate=0.5)
    record = read_record(record_files(tmp_path), [])
    assert "stale_weights" in record.incidents[-1].finding.suspects
    assert {"k3", "reward", "entropy", "length", "grad_norm"} <= record.steps[1].keys()
    assert all(path.name.startswith("step-") for path in (tmp_path / "captures").glob("*.jsonl"))
    assert {record["max_lag"] for record in captures(tmp_path / "captures" / "anomalies")} == {0}
