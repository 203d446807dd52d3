"""`main_ppo +tim=auto` with veRL's own rollout servers and trainers, over the makers' packages."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.engines import tiny_moe
from tests.engines.stacks import SGLANG, VLLM
from tests.engines.trainer_stacks import MEGATRON
from tests.training import ACTOR, ROLLOUT, Run, diagnoses, train

pytestmark = pytest.mark.slow

STEPS, TEMPERATURE, TOP_K = 2, 0.7, 4
SETTINGS = {
    f"{ROLLOUT}.temperature": TEMPERATURE,
    f"{ROLLOUT}.top_k": TOP_K,
    f"{ROLLOUT}.top_p": 0.9,
    f"{ACTOR}.optim.lr": 2e-3,  # so that a missed sync would show
}
# Rounding to bf16 gives about 1e-4 here, and weights that are one update old about 0.5.
SMALL_K3 = 2e-3


# In CI, vLLM meets FSDP in test_agents.py.
STACKS = {"vllm_fsdp": (VLLM,), "vllm_megatron": (VLLM, MEGATRON), "sglang_fsdp": (SGLANG,)}


@pytest.fixture(
    scope="module", params=[pytest.param("vllm_fsdp", marks=pytest.mark.sweep), "vllm_megatron", "sglang_fsdp"]
)
def run(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Run:
    """Once the batch of step 1 has been saved, the trainer is handed wrong routes for it."""
    folder, stacks = tmp_path_factory.mktemp(request.param), STACKS[request.param]
    tiny_moe.write_model(model := folder / "saved")
    options = {"settings": SETTINGS, "prompts": 8 * STEPS, "stacks": stacks, "watchers": ["wrong_routes"]}
    return train(folder, model, "+tim=auto", "++tim.diagnose.steps=[1,2]", steps=STEPS, **options)


def k3(run: Run, step: int, sampled: str, reference: str | None = None) -> float:
    """Between two of a batch's log-probs, or between one and transformers on the weights from before training."""
    rows = run.batch(step)
    if reference:
        expected = [row[reference] for row in rows]
    else:
        scores = tiny_moe.score(run.folder / "model", [row["input_ids"] for row in rows], TEMPERATURE)
        expected = [log_probs[-len(row[sampled]) :] for row, (log_probs, _) in zip(rows, scores, strict=True)]
    d = torch.cat(expected).double() - torch.cat([row[sampled] for row in rows]).double()
    return (d.expm1() - d).mean().item()


def test_every_step_with_an_advantage_trains(run: Run) -> None:
    """The first update is large, and now and then leaves a policy whose samples all earn the same."""
    norms, advantages = run.metric("actor/grad_norm"), run.metric("critic/advantages/max")
    assert len(norms) >= STEPS and advantages[0] > 0
    assert all(0 <= norm < math.inf for norm in norms)
    assert [norm > 0 for norm in norms] == [advantage > 0 for advantage in advantages]


@pytest.mark.parametrize("side", ["rollout_log_probs", "old_log_probs"])
def test_both_sides_start_as_the_saved_model(run: Run, side: str) -> None:
    assert k3(run, 1, side) < SMALL_K3


def test_the_update_reaches_the_engine(run: Run) -> None:
    assert k3(run, 2, "rollout_log_probs", "old_log_probs") < SMALL_K3
    assert k3(run, 2, "rollout_log_probs") > 10 * SMALL_K3, "the update is too small to show a missed sync"


def test_the_guard_reads_the_engine_s_weights_and_objects_only_to_the_wrong_routes(run: Run) -> None:
    assert min(run.metric("tim/guard/sync_verified_ratio")) > 0.95  # a padded vocabulary still adds up
    assert "A weight sync did not land" not in run.log
    assert run.metric("tim/guard/anomalies") == [1, 0]


def test_the_live_diagnosis_finds_the_wrong_routes_and_then_no_fault(run: Run) -> None:
    wrong, healthy = diagnoses(run.folder / "checkpoints")
    assert [(each["cause"], each["side"]) for each in wrong["findings"]] == [("routing", "trainer")]
    assert healthy["k3"] == pytest.approx(run.metric("tim/k3")[1], rel=1e-3)
    assert not healthy["findings"] and not healthy["untested"]
    for each in (wrong, healthy):
        layers = each["location"]["layers"]  # samples vary from run to run, and a fault gives tens
        assert {"layer 0", "layer 1"} < layers.keys() and 0 < max(layers.values()) < 2


def test_the_logged_k3_is_the_batch_s(run: Run) -> None:
    expected = k3(run, 2, "rollout_log_probs", "old_log_probs")
    assert expected > 0
    assert run.metric("tim/k3")[1] == pytest.approx(expected, rel=1e-3)


def test_the_engine_s_routes_reach_the_trainer(run: Run) -> None:
    rows = run.batch(1)
    scores = tiny_moe.score(run.folder / "model", [row["input_ids"] for row in rows])
    agree = []
    for row, (_, expected) in zip(rows, scores, strict=True):
        assert row["routed_experts"].shape == expected.shape
        # The last token is never fed to the engine, and the order of a token's experts means nothing.
        agree.append((row["routed_experts"][:-1].sort().values == expected[:-1].sort().values).all(-1))
    assert torch.cat(agree).float().mean() > 0.95  # bf16 breaks a few near-ties the other way


def test_the_trainer_follows_the_routes_it_is_given(run: Run) -> None:
    rerouted = run.metric("tim/k3")[0]
    assert rerouted > 20 * k3(run, 1, "rollout_log_probs", "old_log_probs")
    # Had the update routed by itself, it would be as far from the recompute as the rollout is.
    assert run.metric("tim/ppo_k3")[0] < rerouted / 1000
    rerouted, faithful = run.metric("tim/rerouted_ratio")
    assert faithful < 0.3 and rerouted > 0.5  # two of the three passes of step 1 had the wrong routes


def test_the_engine_truncates_at_the_temperature_and_reports_the_whole_distribution(run: Run) -> None:
    model = AutoModelForCausalLM.from_pretrained(run.folder / "model", dtype=torch.float32)
    ranks, kept = [], []
    for row in run.batch(1):
        start = len(row["input_ids"]) - len(row["rollout_log_probs"])
        probs = (model(row["input_ids"][None]).logits[0, start - 1 : -1].detach() / TEMPERATURE).softmax(-1)
        ranks.append((probs > probs.gather(1, row["input_ids"][start:, None])).sum(-1))
        kept.append(probs.topk(TOP_K).values.sum(-1))
    assert (torch.cat(ranks) < TOP_K).float().mean() > 0.97  # near-ties aside
    # Log-probs over the kept tokens would be higher than the trainer's by the log of their mass, or more.
    gap = torch.cat([row["rollout_log_probs"] - row["old_log_probs"] for row in run.batch(1)]).mean()
    assert gap.abs() < -torch.cat(kept).log().mean() / 20


def test_python_sockets_stay_on_loopback(run: Run) -> None:
    assert "bind 127.0.0.1" in run.socket_calls, "the log missed veRL's search for a free port"
    assert {call.split()[1] for call in run.socket_calls if not call.startswith("bind")} <= {"127.0.0.1", "::1"}
