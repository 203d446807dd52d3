"""What crosses veRL's queue in a real run on two ranks, with a reference policy and several passes in each update."""

import pytest

from tests.runs.queue_traffic import FAILED_FETCH, REWRITTEN_ROW, traffic
from tests.training import ACTOR, PROMPTS, ROLLOUT, SAMPLES, train

pytestmark = pytest.mark.slow
STEPS = range(1, 5)
ROWS = PROMPTS * SAMPLES


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_moe):
    return train(
        tmp_path_factory.mktemp("queue"),
        tiny_moe,
        "+tim=auto",
        "trainer.n_gpus_per_node=2",
        f"{ROLLOUT}.quantization=int4_group",  # so that the trainer would often route otherwise
        "++tim.match_quantization=false",
        f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu=2",
        f"{ACTOR}.use_kl_loss=true",
        f"{ACTOR}.ppo_mini_batch_size=2",
        f"{ACTOR}.ppo_epochs=2",
        f"{ACTOR}.shuffle=true",
        f"{ACTOR}.optim.lr=0",
        steps=len(STEPS),
        watchers=["queue_traffic"],
    )


def reads(run, step, field, *ranks):
    return traffic(run, "reads.jsonl", step, field, *ranks)


@pytest.mark.parametrize("step", STEPS)
def test_routes_cross_once_and_a_micro_batch_at_a_time(run, step):
    assert reads(run, step, "routed_experts", "0", "1") == [2] * (ROWS // 2)
    assert sum(reads(run, step, "input_ids", "0", "1")) == 3 * ROWS  # the recompute, the reference and the update


def test_the_update_replays_what_the_recompute_did(run):
    assert min(run.metric("tim/rerouted_ratio")) > 0
    assert max(run.metric("tim/ppo_k3")) < 1e-9


def test_rows_whose_routes_do_not_come_route_by_themselves_and_say_so(run):
    assert [step for step in STEPS if "tim/fallback/routing_replay" in run.steps[step]] == [FAILED_FETCH]
    assert "routes did not come from veRL's queue: TimeoutError: a storage unit was made to time out" in run.log


def test_the_driver_does_not_read_back_the_old_log_probs(run):
    assert reads(run, 1, "old_log_probs", "driver") == [ROWS]  # veRL's own read, for the advantages
    assert reads(run, 1, "loss_mask", "driver") == [ROWS]


def test_a_row_that_changes_after_the_recompute_is_read_again(run):
    assert [step for step in STEPS if run.steps[step]["tim/non_finite_ratio"]] == [REWRITTEN_ROW]


@pytest.mark.parametrize("step", STEPS)
def test_the_ranks_write_the_weights_and_the_driver_only_for_a_batch_that_has_changed(run, step):
    assert traffic(run, "writes.jsonl", step, "tim_weights", "0", "1") == [ROWS // 2] * 2
    assert traffic(run, "writes.jsonl", step, "tim_weights", "driver") == ([ROWS] if step == REWRITTEN_ROW else [])
    assert sum(reads(run, step, "tim_weights", "0", "1")) == ROWS  # in the update alone
