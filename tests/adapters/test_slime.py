"""Called as slime's `policy_loss_function` calls its hook: by keyword, with ragged rows and one flat loss."""

from argparse import Namespace

import pytest
import torch

from tests import reference
from tim_adapters import slime
from tim_plugin import TimError

LENGTHS = [5, 0, 9, 3, 7]
CORRECTIONS = {"tis": {"upper": 1.2}, "sequence_rejection": {"threshold": 0.03}}


def call(tim, lengths=LENGTHS, spoil=lambda rollout: None, **settings):
    random = torch.Generator().manual_seed(0)
    rollout = [-1 - torch.rand(length, generator=random) for length in lengths]
    old = [row + 0.25 * torch.randn(len(row), generator=random) for row in rollout]
    masks = [(torch.arange(length) != 1).int() for length in lengths]
    loss = torch.randn(sum(lengths), generator=random, requires_grad=True)
    spoil(rollout)
    result = slime.correct(
        args=Namespace(tim=tim, **settings),
        pg_loss=loss,
        train_log_probs=old,
        rollout_log_probs=rollout,
        loss_masks=masks,
        total_lengths=[length + 4 for length in lengths],
        response_lengths=lengths,
    )
    rows = [reference.rows_of(mask[None], r[None], o[None])[0] for mask, r, o in zip(masks, rollout, old, strict=True)]
    return loss, masks, [row for row in rows if row], result


def test_weights_and_metrics_equal_the_reference():
    loss, masks, rows, (weighted, returned_masks, metrics) = call({"corrections": CORRECTIONS})
    weighted.sum().backward()
    sampled, weights = torch.cat(masks).bool(), reference.weights(rows, CORRECTIONS)
    assert loss.grad[sampled].tolist() == pytest.approx([weight for row in weights for weight in row], rel=1e-5)
    assert returned_masks is masks and all(values.shape == loss.shape for values in metrics.values())
    expected = reference.mismatch_metrics(rows) | reference.weight_metrics(weights)
    expected |= {"tim/non_finite_ratio": 0, "tim/differing_token_ratio": 1}
    assert 0 < expected["tim/dropped_token_ratio"] < 1
    for name, values in metrics.items():
        assert values[sampled].mean().item() == pytest.approx(expected[name], rel=1e-4)


def test_a_token_with_no_log_prob_is_dropped_and_an_empty_micro_batch_has_the_same_metrics():
    *_, (weighted, _, metrics) = call("tis", spoil=lambda rollout: rollout[0][:2].fill_(torch.nan))
    assert weighted[0] == 0 and weighted.isfinite().all() and metrics["tim/non_finite_ratio"].sum() == 1
    assert list(call("tis", lengths=[0])[-1][2]) == list(metrics)


@pytest.mark.parametrize(
    "tim, settings, message",
    [
        (None, {}, "--custom-config-path"),
        ("opsm", {}, "opsm is not supported in slime"),
        ("m2po", {}, "m2po is not supported in slime"),
        ("tis-srs-k3-corr-ratio", {}, "threshold of auto is not supported in slime"),
        ("moe", {}, "routing_replay is not supported in slime"),
        (["tis", {"denominator": "kept"}], {}, "denominator is not supported"),
        ("tis", {"context_parallel_size": 2}, "context parallelism"),
        ("tis", {"spoil": lambda rollout: rollout[0].exp_()}, "a log-prob is at most 0"),
    ],
)
def test_what_the_hook_cannot_do_is_refused_by_name(tim, settings, message):
    with pytest.raises(TimError, match=message):
        call(tim, **settings)


@pytest.mark.parametrize(("tim", "use_tis"), [("tis", False), ("m2po", False), (None, False), ("monitor", True)])
def test_measuring_alone_leaves_the_loss_as_it_is_bad_values_included(tim, use_tis):
    def spoil(rollout):
        rollout[0][0] = torch.nan

    loss, _, _, (returned, _, metrics) = call(tim, spoil=spoil, use_tis=use_tis, get_mismatch_metrics=True)
    assert returned is loss
    assert metrics["tim/k3"].equal(call("tis", spoil=spoil)[-1][2]["tim/k3"])
    assert not metrics["tim/dropped_token_ratio"].any()


def test_a_recipe_without_use_tis_says_that_it_has_no_effect(capsys):
    call("icepop", use_tis=False)
    assert "`tim: icepop` has no effect" in capsys.readouterr().err


def test_the_guard_may_be_switched_off_but_cannot_stop():
    assert call(["tis", {"guard": "none"}])[-1][0].equal(call("tis")[-1][0])
    with pytest.raises(TimError, match="guard is not supported in slime"):
        call(["tis", {"guard": "stop"}])
