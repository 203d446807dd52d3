"""The trainer's weights under `match_quantization`, bit for bit against veRL's, vLLM's and torchao's quantisers."""

import json
import sys

import pytest

from tests.engines.stacks import ENGINES, Stack
from tests.launcher import environment, launch

pytestmark = pytest.mark.slow
# Each comparison, and how many tensors it has at least.
PINNED = {"vllm_fp8": 100, "sglang_fp8": 50, "vllm_activations": 1, "vllm_int8": 1, "vllm_torchao": 2}
# The sync check has to prove each tensor that those quantisers made.
PINNED |= {"checked_fp8": 20, "checked_torchao": 2}


@pytest.mark.parametrize(
    ("engine", "comparisons"),
    [("vllm", PINNED), pytest.param("vllm-0.36.0", {"vllm_int8": 1, "vllm_int4": 1}, marks=pytest.mark.sweep)],
)
def test_no_weight_differs(tmp_path, engine, comparisons):
    stacks = ENGINES[engine], Stack(("families", "torchao"), {})
    command = [sys.executable, "-m", "tests.engines.programs.quantizers", *comparisons]
    launch(command, tmp_path, environment(tmp_path, *stacks))
    found = json.loads((tmp_path / "output.json").read_text())
    for name, least in comparisons.items():
        assert len(found[name]) >= least
        assert not {tensor: count for tensor, count in found[name].items() if count}, name
