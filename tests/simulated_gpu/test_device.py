import sys

import pytest

from tests.engines.trainer_stacks import SIMULATED_GPU
from tests.launcher import environment, launch


@pytest.mark.slow
def test_it_refuses_and_counts_what_a_gpu_would(tmp_path):
    launch([sys.executable, "-m", "tests.simulated_gpu.checks"], tmp_path, environment(tmp_path, SIMULATED_GPU))
