"""In a real run on a pipeline of two stages, routes cross veRL's queue once for the whole model-parallel group."""

import pytest

from tests.engines.stacks import VLLM
from tests.engines.tiny_moe import write_model
from tests.engines.trainer_stacks import MEGATRON
from tests.runs.queue_traffic import FAILED_FETCH, traffic
from tests.training import ACTOR, PROMPTS, ROLLOUT, SAMPLES, train

pytestmark = pytest.mark.slow
STEPS = range(1, 4)
ROWS = PROMPTS * SAMPLES
PIPELINE = (f"{ACTOR}.megatron.pipeline_model_parallel_size=2",)
TENSOR = tuple(
    f"{ACTOR}.megatron.{size}"
    for size in ("tensor_model_parallel_size=2", "expert_model_parallel_size=2", "expert_tensor_parallel_size=1")
)


@pytest.fixture(scope="module", params=[PIPELINE, pytest.param(TENSOR, marks=pytest.mark.sweep)], ids=["PP", "TP"])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared_routes")
    write_model(folder / "saved")
    return train(
        folder,
        folder / "saved",
        "+tim@tim=auto",
        "trainer.n_gpus_per_node=2",
        *request.param,
        f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu=2",
        f"{ACTOR}.ppo_micro_batch_size_per_gpu=2",
        steps=len(STEPS),
        stacks=[VLLM, MEGATRON],
        watchers=["queue_traffic", "wrong_routes"],
    )


@pytest.mark.parametrize("step", STEPS[1:])  # the first has two recomputes
def test_only_the_first_rank_fetches_routes(run, step):
    assert traffic(run, "reads.jsonl", step, "routed_experts", "0") == [2] * (ROWS // 2)
    assert traffic(run, "reads.jsonl", step, "routed_experts", "1") == []


def test_both_ranks_replay_them(run):
    wrong, _, faithful = run.metric("tim/rerouted_ratio")
    assert wrong > 0.5  # two of that step's three passes had wrong routes, and each stage has half of the sites
    assert faithful < 0.1
    assert max(run.metric("tim/ppo_k3")) < 1e-9


def test_a_failed_fetch_costs_only_its_own_step(run):
    assert [step for step in STEPS if "tim/fallback/routing_replay" in run.steps[step]] == [FAILED_FETCH]


def test_one_rank_weighs_the_group_s_rows(run):
    assert traffic(run, "writes.jsonl", 2, "tim_weights", "0", "1", "driver") == [ROWS]
    assert set(run.metric("tim/errors")) == {0}
