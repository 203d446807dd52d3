import pytest
import torch

from tests.exact.test_triton import run
from tim_plugin.guard.weights import fused_sums

PROGRAM = "tests.guard.triton_program"


@pytest.mark.slow
def test_on_the_simulated_gpu_the_kernel_gives_the_host_s_fingerprint(tmp_path):
    assert "interpreted" in run("interpret", tmp_path, PROGRAM)


@pytest.mark.slow
def test_the_kernel_compiles_for_sm_80_and_sm_90(tmp_path):
    assert "compiled" in run("compile", tmp_path, PROGRAM)


def test_where_triton_cannot_run_the_sums_are_torchs_and_the_log_says_so(capsys):
    assert fused_sums.checked_kernel.__wrapped__(torch.device("cpu"), torch.float32, (torch.bfloat16,)) is None
    assert "are taken in torch, which is slower" in capsys.readouterr().out
