"""The commands that load a model, on the GPU that they pick by default."""

import json
import re

import pytest
import torch

from tests.gpu.test_runs import write_model
from tim_plugin.cli import main

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_the_doctor_clears_a_probe_s_capture_and_names_a_wrong_temperature(tmp_path, capsys):
    model = str(write_model(tmp_path / "model"))
    capture = tmp_path / "capture.jsonl"
    (tmp_path / "prompts.txt").write_text("1 2 3\n4 5\n")
    options = ["--prompts", str(tmp_path / "prompts.txt"), "--temperature", "0.7", "--sequences", "64"]
    assert main(["probe", model, "--capture", str(capture), *options]) == 0
    assert main(["doctor", str(capture), "--model", model]) == 0
    assert main(["locate", model, "--prompts", str(tmp_path / "prompts.txt")]) == 0
    print(capsys.readouterr().out)

    capture.write_text(re.sub(r'"temperature": ?0.7', '"temperature":1.0', capture.read_text()))
    assert main(["doctor", str(capture), "--model", model, "--json"]) == 1
    assert [finding["cause"] for finding in json.loads(capsys.readouterr().out)["findings"]] == ["temperature"]
