"""Each arm of the experiment trains on what its name says."""

import copy
from dataclasses import replace

import pytest
import torch

from benchmarks.collapse import pretrained, task
from benchmarks.collapse.confirm import confirm
from benchmarks.collapse.grid import ARMS, Run
from benchmarks.collapse.training import Trainer, train
from tests import draws
from tim_plugin.cli.recipes import recipe_texts


def weights_of(arm, d, threshold):
    """Of one sequence's tokens."""
    tis, k3 = d.exp().clamp(max=2), (d.expm1() - d).mean()
    return {
        "uncorrected": lambda: torch.ones_like(d),
        "tis": lambda: tis,
        "score-centering-tis": lambda: tis,
        "srs-k3-corr-ratio": lambda: torch.ones_like(d) * (k3 <= threshold),
        "tis-srs-k1-corr-ratio": lambda: tis * (d.mean().abs() <= threshold),
        "verl-tis-rejection": lambda: tis * (k3 <= threshold),
    }[arm]()


@pytest.mark.parametrize(
    "arm",
    ["uncorrected", "tis", "score-centering-tis", "srs-k3-corr-ratio", "tis-srs-k1-corr-ratio", "verl-tis-rejection"],
)
def test_a_reinforce_step_follows_the_float64_gradient(arm, setting, start):
    trainer, sampled = Trainer(Run("moe", "reinforce", arm, 0), replace(setting, rejected_share=0.3), start), []
    sample, model = trainer.sample, copy.deepcopy(trainer.model).double()
    model.set_experts_implementation("eager")
    trainer.sample = lambda *arguments: sampled.extend(sample(*arguments)) or sampled
    trainer._optimizer = torch.optim.SGD(trainer.model.parameters(), 1.0)
    trainer.step(1)

    log_probs, weights, rewards, centres = [], [], [], []
    for each in sampled:
        ids, cut = torch.tensor(each.token_ids), each.mask.index(1)
        logits = model(ids[None]).logits[0, cut - 1 : -1]
        log_probs.append(logits.log_softmax(-1).gather(1, ids[cut:, None])[:, 0])
        for row, *top in zip(logits, *each.top_log_probs[cut:].dense(), strict=True) if each.top_log_probs else ():
            centres.append(draws.score(row, 0, [], dict(zip(*(part.tolist() for part in top), strict=True)), {})[1])
        weights.append(
            weights_of(arm, log_probs[-1].detach() - torch.tensor(each.rollout_log_probs[cut:]), trainer.threshold)
        )
        rewards += [task.reward(each.token_ids[:cut], each.token_ids)] * (len(ids) - cut)
    log_probs, weights, rewards = torch.cat(log_probs), torch.cat(weights), torch.tensor(rewards).double()
    assert (weights == 0).any() == (trainer.threshold is not None)
    whitened = rewards[weights > 0] if ARMS[arm].stock else rewards  # veRL rejects before it takes advantages
    centred = log_probs * weights - (torch.stack(centres) if centres else 0)
    assert bool(centres) == ("centering" in arm)
    (-centred * (rewards - whitened.mean()) / whitened.std()).mean().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    for before, after in zip(model.parameters(), trainer.model.parameters(), strict=True):
        torch.testing.assert_close((before - after).detach(), before.grad, atol=2e-5, rtol=1e-3)
    assert model.lm_head.weight.grad.abs().max() > 1e-2


def test_the_mismatch_is_the_engine_s_own(setting, start):
    arms = ("exact", "uncorrected-bf16", "uncorrected-fp8", "uncorrected")
    k3 = [Trainer(Run("moe", "grpo", arm, 0), setting, start).step(1)["tim/k3"] for arm in arms]
    assert 0 == k3[0] < k3[1] < k3[2] < k3[3]


@pytest.mark.parametrize("arm", ["bypass", "srs-k3-ppo-ratio", "m2po", "opsm", "moe", "match-quantization"])
def test_a_treatment_changes_the_update_and_not_the_first_batch(arm, setting, start):
    setting = replace(setting, batch=128, grpo_rate=3e-3)
    plain, treated = (Trainer(Run("moe", "grpo", name, 0), setting, start) for name in ("uncorrected", arm))
    if arm == "m2po":  # this model's mean of d² is below the recipe's threshold
        treated.config.corrections["m2po"]["threshold"] = 1e-3
    rewards = [each.step(1)["critic/score/mean"] for each in (plain, treated)]
    assert rewards[0] == pytest.approx(rewards[1], abs=0.05 if arm == "moe" else 0)  # the head changes the engine
    assert not plain.model.lm_head.weight.equal(treated.model.lm_head.weight)


@pytest.mark.parametrize("arm", [name for name, arm in ARMS.items() if "auto" in recipe_texts()[arm.recipe]])
def test_no_arm_runs_on_an_automatic_threshold(setting, start, arm):
    """The published figures are of fixed ones."""
    corrections = Trainer(Run("moe", "reinforce", arm, 0), setting, start).config.corrections
    assert "auto" not in [value for options in corrections.values() for value in options.values()]


def test_the_pretrained_model_s_loop_learns_the_demo_s_task(tiny_moe):
    setting = replace(pretrained.SETTING, reinforce_rate=3e-3, steps=6)
    result = pretrained.train(pretrained.RUNS[-1], tiny_moe, setting)
    assert result["judged"][-1] > result["judged"][0] + 0.05 and result["steps"][-1]["tim/k3"] < 2e-3


@pytest.mark.slow
def test_main_ppo_trains_the_same_run(setting, start, tmp_path, launcher_environment):
    run, setting = Run("moe", "reinforce", "tis-srs-k3-corr-ratio", 0), replace(setting, batch=128)
    ours, theirs = train(run, setting, start), confirm(run, setting, start, tmp_path / "run")
    assert theirs["judged"] == pytest.approx(ours["judged"], abs=0.15) and len(theirs["steps"]) == 2
    first = theirs["steps"][0]
    assert first["critic/score/mean"] == pytest.approx(ours["steps"][0]["critic/score/mean"], abs=0.2)
    assert 1 / 3 < first["tim/k3"] / ours["steps"][0]["tim/k3"] < 3
    assert 0 < first["tim/rejected_sequence_ratio"] < 0.3
