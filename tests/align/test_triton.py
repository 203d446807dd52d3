import pytest
import torch

from tests.exact.test_triton import run
from tim_plugin.align import head_passes

PROGRAM = "tests.align.triton_program"


@pytest.mark.slow
def test_on_the_simulated_gpu_the_head_s_kernels_match_float64(tmp_path):
    assert "interpreted" in run("interpret", tmp_path, PROGRAM)


@pytest.mark.slow
def test_the_head_s_kernels_compile_for_sm_80_and_sm_90(tmp_path):
    assert "compiled" in run("compile", tmp_path, PROGRAM)


def test_where_triton_cannot_run_the_head_works_in_torch_and_the_log_says_so(capsys):
    assert head_passes.checked_kernels.__wrapped__(torch.device("cpu")) is head_passes
    assert "are taken in torch, which is slower" in capsys.readouterr().out
