import sys

import pytest

from tests.engines.stacks import MEGATRON, SGLANG, TRL, VLLM
from tests.launcher import ROOT, environment, launch

pytestmark = pytest.mark.slow


def test_each_patch_fits_the_real_package_and_is_a_row_in_the_docs(tmp_path):
    command = [sys.executable, "-m", "tests.engines.programs.patch_table"]
    launch(command, tmp_path, environment(tmp_path, VLLM, SGLANG, MEGATRON, TRL))
    table = (ROOT / "docs" / "verl.md").read_text().partition("| target | when, and what | file |\n|---|---|---|\n")[2]
    expected = (tmp_path / "patches.md").read_text()
    assert expected and table.partition("\n\n")[0].splitlines() == expected.splitlines(), f"Paste {tmp_path}/patches.md"
