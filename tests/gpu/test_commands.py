"""The commands that load a model, on the GPU that they pick by default."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.gpu.test_runs import write_model
from tim_plugin import Trajectory, score
from tim_plugin.cli import main

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_the_doctor_clears_a_probe_s_capture_and_names_a_wrong_temperature(tmp_path, capsys):
    model = str(write_model(tmp_path / "model"))
    capture = tmp_path / "capture.jsonl"
    (tmp_path / "prompts.txt").write_text("1 2 3\n4 5\n")
    options = ["--prompts", str(tmp_path / "prompts.txt"), "--temperature", "0.7", "--sequences", "64"]
    assert main(["probe", model, "--capture", str(capture), *options]) == 0
    rows = [json.loads(line) for line in capture.read_text().splitlines()]
    for row in rows:  # the doctor takes a row's routes to have been replayed, and these were not
        del row["routes"]
    write_rows(capture, rows)
    assert main(["doctor", str(capture), "--model", model]) == 0
    assert main(["locate", model, "--prompts", str(tmp_path / "prompts.txt")]) == 0
    capsys.readouterr()

    loaded = AutoModelForCausalLM.from_pretrained(model).cuda()
    for row in rows:  # as a trainer that ignores the temperature
        trajectory = Trajectory(row["token_ids"], row["mask"], row["rollout_log_probs"])
        row["trainer_log_probs"] = score(loaded, [trajectory], 1.0)[0].tolist()
    write_rows(capture, rows)
    assert main(["doctor", str(capture), "--model", model, "--json"]) == 1
    assert [finding["cause"] for finding in json.loads(capsys.readouterr().out)["findings"]] == ["temperature"]
