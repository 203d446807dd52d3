"""The trainer's side of a live diagnosis on simulated GPUs. test_fault_matrix.py has the same faults in whole runs."""

import sys

import pytest
import torch

from tests.engines import tiny_moe
from tests.engines.trainer_stacks import FSDP1_LINE, FSDP2_LINE, MEGATRON, MEGATRON_LINE, RECOMPUTE_LINE, SIMULATED_GPU
from tests.launcher import environment, launch

pytestmark = pytest.mark.slow
# Each fault is the ending of a module's name, and whether all ranks fail there or only the last.
ON_FSDP = [("layers.0.self_attn.q_proj", False), ("layers.1.mlp", False), ("model.rotary_emb", True)]
CASES = {
    "FSDP1": (FSDP1_LINE, 2, ON_FSDP),
    "FSDP2": (FSDP2_LINE, 2, ON_FSDP),
    "FSDP1 alone": (FSDP1_LINE, 1, ON_FSDP),
    "Megatron": (f"{MEGATRON_LINE} {RECOMPUTE_LINE}", 2, [("layers.1.mlp", True)]),
}
on_each_backend = pytest.mark.parametrize("backend", CASES)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live_failures")
    tiny_moe.write_model(folder / "moe", vocab_size=4096)
    torch.save(CASES, folder / "input.pt")
    command = [sys.executable, "-m", "tests.engines.programs.live_failures"]
    launch(command, folder, environment(folder, MEGATRON, SIMULATED_GPU))
    return torch.load(folder / "output.pt", weights_only=False)


@on_each_backend
def test_a_diagnosis_needs_no_more_memory_than_the_step(results, backend):
    for rank in results[backend]:
        diagnosis, step = rank["peaks"]
        print(f"{backend}: {diagnosis / step:.2f} of the step's peak")
        assert not rank["errors"]
        assert diagnosis <= step


@on_each_backend
def test_a_rank_that_runs_out_of_memory_says_so_and_the_next_step_is_unchanged(results, backend):
    ranks = results[backend]
    assert not any(rank["turned off"] for rank in ranks)
    for ending, on_all in CASES[backend][2]:
        for number, rank in enumerate(ranks):
            for job in ("alone", "together", "shaken"):
                error, is_intact = rank[ending, job]
                assert is_intact
                assert (error or "").startswith("OutOfMemoryError") == (on_all or number == len(ranks) - 1)
            torch.testing.assert_close(rank[ending], rank["healthy"], rtol=0, atol=0)
