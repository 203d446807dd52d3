import sys

import pytest

from tests.engines.stacks import VLLM
from tests.launcher import environment, launch


@pytest.mark.slow
def test_a_hardware_plugin_s_own_processor_loads_and_gets_the_temperature_once(tmp_path):
    command = [sys.executable, "-m", "tests.engines.programs.vllm_other_processor"]
    launch(command, tmp_path, environment(tmp_path, VLLM, TIM_VLLM="1"))
