"""What an update should have been: the same batch through transformers in float64, and tests/reference.py."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import reference
from tests.training import LEARNING_RATE


def ppo(theta, old, rollout, advantages):
    """veRL's `vanilla` at its defaults: clipped at 0.2, and at 3 for negative advantages."""
    ratio = (theta - old).exp()
    clipped = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2))
    return torch.where(advantages < 0, torch.minimum(clipped, -3 * advantages), clipped)


def _model(run, weights):
    model = AutoModelForCausalLM.from_pretrained(run.folder / "model", experts_implementation="eager").double()
    model.load_state_dict(weights)
    return model


def _log_probs(model, row):
    logits = model(torch.cat([row["prompts"], row["responses"]])[None]).logits[0, len(row["prompts"]) - 1 : -1]
    return logits.log_softmax(-1).gather(-1, row["responses"][:, None])[:, 0]


def _tokens(*columns):
    return [reference.Token(*values) for values in zip(*(column.tolist() for column in columns), strict=True)]


def _m2po_in_the_run_s_order(rows):
    """Rows of a group often begin alike, and float32's rounding decides which of two such tokens is at the cut."""

    def m2po(recomputed, **options):
        recorded = [_tokens(row["rollout_log_probs"], row["old_log_probs"]) for row in rows]
        for theirs, ours in zip(recorded, recomputed, strict=True):
            assert [token.d for token in theirs] == pytest.approx([token.d for token in ours], abs=1e-4)
        return reference.m2po(recorded, **options)

    return m2po


def check_step(
    run, step, before=None, during=None, *, mini_batches=1, kept=False, bypass=False, loss=ppo, methods=None
):
    """Assert that the weights moved as SGD says, and that the logged metrics are the batch's. Returns the weights.

    `before` and `during` are the corrections that run on an update's whole batch, and on each of its mini-batches.
    """
    methods = reference.METHODS | (methods or {})
    updates = [update for update in run.updates if update["step"] == step]
    old_model, model = (_model(run, updates[0]["before"]) for _ in range(2))
    measured, seen, final = [], [], []
    for update in updates:
        # From the run's own weights: beside an update with no advantage, the last one's rounding would look large.
        model.load_state_dict(update["before"])
        rows = update["rows"]
        assert all(row["response_mask"].all() for row in rows)
        recomputed = [_log_probs(old_model, row).detach() for row in rows]
        rollout, advantages = ([row[name].double() for row in rows] for name in ("rollout_log_probs", "advantages"))
        old, size = rollout if bypass else recomputed, len(rows) // mini_batches
        both_sides = list(map(_tokens, rollout, recomputed))
        measured += both_sides[:size] if bypass else both_sides
        early = reference.weights(both_sides, before or {}, methods | {"m2po": _m2po_in_the_run_s_order(rows)})
        scale = sum(map(len, early)) / sum(w > 0 for row in early for w in row) if kept else 1

        for start in range(0, len(rows), size):
            part = range(start, start + size)
            theta = {i: _log_probs(model, rows[i]) for i in part}
            tokens = [_tokens(rollout[i], old[i], theta[i], advantages[i]) for i in part]
            late = reference.weights(tokens, during or {}, methods)
            weights = {i: torch.tensor(early[i]).double() * torch.tensor(w) for i, w in zip(part, late, strict=True)}
            total = sum((weights[i] * loss(theta[i], old[i], rollout[i], advantages[i])).sum() for i in part)
            model.zero_grad()
            (scale * total / sum(map(len, tokens))).backward()
            torch.optim.SGD(model.parameters(), LEARNING_RATE).step()
            final += [weights[i].tolist() for i in part]
            seen += tokens
        error = distance(update, dict(model.named_parameters()))
        print(f"step {step}: the update is within {error:.1e} of the reference")
        assert error < 1e-3, "another update"

    metrics = reference.mismatch_metrics(measured) | reference.weight_metrics(final) | reference.policy_metrics(seen)
    assert {name: run.steps[step][name] for name in metrics} == pytest.approx(metrics, rel=1e-3, abs=1e-5)
    return final


def distance(update, other_after):
    """How far other weights are from the update's result, relative to the size of the update."""

    def gap(weights):
        return torch.cat([(weights[name] - after).flatten() for name, after in update["after"].items()]).norm().item()

    return gap(other_after) / max(gap(update["before"]), 1e-12)
