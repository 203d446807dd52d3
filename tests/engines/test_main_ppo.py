"""`main_ppo +tim=tis` with veRL's own rollout servers and trainers, over the makers' packages."""

import math

import pytest
import torch

from tests.engines import tiny_moe
from tests.engines.stacks import MEGATRON, SGLANG, VLLM
from tests.engines.training import Training, train

pytestmark = pytest.mark.slow

STEPS = 3
# Rounding to bf16 gives about 1e-4 here, and weights that are one update old about 0.5.
SMALL_K3 = 2e-3


@pytest.fixture(scope="module")
def vllm_fsdp(tmp_path_factory: pytest.TempPathFactory) -> Training:
    return train(tmp_path_factory.mktemp("vllm_fsdp"), VLLM, steps=STEPS)


@pytest.fixture(scope="module")
def sglang_fsdp(tmp_path_factory: pytest.TempPathFactory) -> Training:
    return train(tmp_path_factory.mktemp("sglang_fsdp"), SGLANG, steps=STEPS)


@pytest.fixture(scope="module")
def vllm_megatron(tmp_path_factory: pytest.TempPathFactory) -> Training:
    """With one more step, in which the trainer is handed wrong routes."""
    folder, last = tmp_path_factory.mktemp("vllm_megatron"), STEPS + 1
    return train(folder, VLLM, MEGATRON, steps=last, TIM_TEST_REROUTED_STEP=str(last))


@pytest.fixture(params=["vllm_fsdp", "vllm_megatron", "sglang_fsdp"])
def run(request: pytest.FixtureRequest) -> Training:
    return request.getfixturevalue(request.param)


def k3(run: Training, step: int, sampled: str, reference: str | None = None) -> float:
    """Between two of a batch's log-probs, or between one and transformers on the weights from before training."""
    rows = run.batch(step)
    if reference:
        expected = [row[reference] for row in rows]
    else:
        scores = tiny_moe.score(run.folder / "model", [row["input_ids"] for row in rows])
        expected = [log_probs[-len(row[sampled]) :] for row, (log_probs, _) in zip(rows, scores, strict=True)]
    d = torch.cat(expected).double() - torch.cat([row[sampled] for row in rows]).double()
    return (d.expm1() - d).mean().item()


def test_every_step_trains(run: Training) -> None:
    norms = run.metric("actor/grad_norm")
    assert len(norms) >= STEPS
    assert all(0 < norm < math.inf for norm in norms)


@pytest.mark.parametrize("side", ["rollout_log_probs", "old_log_probs"])
def test_both_sides_start_as_the_saved_model(run: Training, side: str) -> None:
    assert k3(run, 1, side) < SMALL_K3


@pytest.mark.parametrize("step", range(2, STEPS + 1))
def test_updates_reach_the_engine(run: Training, step: int) -> None:
    assert k3(run, step, "rollout_log_probs", "old_log_probs") < SMALL_K3
    assert k3(run, step, "rollout_log_probs") > 10 * SMALL_K3, "the update is too small to show a missed sync"


def test_the_logged_k3_is_the_batch_s(run: Training) -> None:
    logged = run.metric("tim/k3")
    expected = [k3(run, step, "rollout_log_probs", "old_log_probs") for step in range(1, len(logged) + 1)]
    assert min(expected) > 0
    assert logged == pytest.approx(expected, rel=1e-3)


def test_the_engine_s_routes_reach_the_trainer(run: Training) -> None:
    rows = run.batch(1)
    scores = tiny_moe.score(run.folder / "model", [row["input_ids"] for row in rows])
    agree = []
    for row, (_, expected) in zip(rows, scores, strict=True):
        assert row["routed_experts"].shape == expected.shape
        # The last token is never fed to the engine, and the order of a token's experts means nothing.
        agree.append((row["routed_experts"][:-1].sort().values == expected[:-1].sort().values).all(-1))
    assert torch.cat(agree).float().mean() > 0.95  # bf16 breaks a few near-ties the other way


def test_megatron_follows_the_routes_it_is_given(vllm_megatron: Training) -> None:
    *faithful, rerouted = vllm_megatron.metric("tim/k3")
    assert rerouted > 20 * max(faithful)
    # Had the update routed by itself, it would be as far from the recompute as the rollout is.
    assert vllm_megatron.metric("tim/ppo_k3")[-1] < rerouted / 1000


def test_python_sockets_stay_on_loopback(run: Training) -> None:
    assert "bind 127.0.0.1" in run.socket_calls, "the log missed veRL's search for a free port"
    assert {call.split()[1] for call in run.socket_calls if not call.startswith("bind")} <= {"127.0.0.1", "::1"}
