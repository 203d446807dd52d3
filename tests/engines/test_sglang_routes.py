"""The half of `sglang_routes` that `main_ppo` does not reach by default: a server with a tokenizer."""

import sys
from pathlib import Path

import pytest
import torch

from tests.engines import tiny_moe
from tests.engines.stacks import SGLANG, SGLANG_ARGUMENTS
from tests.launcher import environment, launch

pytestmark = pytest.mark.slow


def test_a_server_with_a_tokenizer_returns_routes_once_patched(tmp_path: Path) -> None:
    tiny_moe.write_model(tmp_path / "model")
    torch.save((SGLANG_ARGUMENTS, [9, 10, 11, 12, 4]), tmp_path / "input.pt")
    launch([sys.executable, "-m", "tests.engines.programs.sglang_server"], tmp_path, environment(tmp_path, SGLANG))
    unpatched, token_ids, routes = torch.load(tmp_path / "output.pt")

    assert "routed_experts_capturer" in unpatched, "veRL no longer needs this half of the patch"
    ((_, expected),) = tiny_moe.score(tmp_path / "model", [token_ids])
    assert routes.shape == expected[:-1].shape
    assert (routes.sort().values == expected[:-1].sort().values).all(-1).float().mean() > 0.85
