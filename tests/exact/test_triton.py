"""Triton is kept out of the test environment, where vLLM's CPU worker must not see it, so these run apart."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engines.trainer_stacks import SIMULATED_GPU

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def run(task, folder, program="tests.exact.triton_program"):
    for package in Path(sys.prefix, "engines", "sglang").glob("triton*"):
        (folder / package.name).symlink_to(package)
    path = [folder]
    variables = {"TRITON_CACHE_DIR": str(folder / "cache"), "OMP_NUM_THREADS": "1"}
    if task == "interpret":
        path += [ROOT, ROOT / "tests" / "shims"]
        variables |= SIMULATED_GPU.environment
    variables["PYTHONPATH"] = os.pathsep.join(map(str, path))
    command = [sys.executable, "-m", program, task]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def test_on_the_simulated_gpu_the_kernels_are_accurate_and_invariant(tmp_path):
    assert "interpreted" in run("interpret", tmp_path)


def test_every_kernel_compiles_for_sm_80_and_sm_90(tmp_path):
    names = "attention convolve delta_replay delta_reverse delta_rule keys matmul norm norm_gradient outer pointwise"
    assert f"compiled {names} queries row_sum softmax" in run("compile", tmp_path)
