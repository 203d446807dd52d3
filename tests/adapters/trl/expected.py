"""What one step of `grpo.train` should have been, in float64."""

import json
import zlib

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import reference

ROWS, GROUP, LEARNING_RATE = 16, 4, 0.05


def reward(completion_ids, **_):
    return [zlib.crc32(bytes(ids)) % 5 / 4 for ids in completion_ids]


def check_step(folder, model, after, logged, corrections, kept=False, bypass=False):
    """Assert that the weights moved as SGD says, and that the logged metrics are the batch's."""
    parts = [json.loads(path.read_text()) for path in sorted(folder.glob("rollout*.json"))]
    prompts, completions, rollout = ([row for part in parts for row in part[name]] for name in parts[0])
    rewards = torch.tensor(reward(completions)).double().view(-1, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)).flatten().tolist()
    model = AutoModelForCausalLM.from_pretrained(model, experts_implementation="eager").double()
    thetas, rows, measured = [], [], []
    for prompt, ids, sampled, advantage in zip(prompts, completions, rollout, advantages, strict=True):
        logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
        thetas.append(theta := logits.log_softmax(-1)[range(len(ids)), ids])
        pairs = list(zip(sampled, theta.tolist(), strict=True))
        rows.append([reference.Token(r, r if bypass else t, t, advantage) for r, t in pairs])
        measured.append([reference.Token(r, t) for r, t in pairs])
    weights, loss = reference.weights(rows, corrections), 0
    for theta, row, row_weights, advantage in zip(thetas, rows, weights, advantages, strict=True):
        ratio = (theta - theta.new_tensor([token.old for token in row])).exp()
        loss -= (
            torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) * ratio.new_tensor(row_weights)
        ).sum()
    flat = [weight for row in weights for weight in row]
    (loss / (sum(map(bool, flat)) if kept else len(flat))).backward()
    for name, weight in model.named_parameters():
        torch.testing.assert_close((weight - after[name]).detach() / LEARNING_RATE, weight.grad, atol=2e-5, rtol=1e-3)
    expected = reference.mismatch_metrics(measured) | reference.weight_metrics(weights)
    assert {name: logged[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-6)
    return expected
