import copy
import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.doctor.records import save
from tim_plugin import generate, score
from tim_plugin.cli import main
from tim_plugin.data.capture import capture_record, write_capture
from tim_plugin.hf.precision import quantize


@pytest.fixture(scope="module")
def capture(tiny_moe, tmp_path_factory):
    """Step 1 is the saved model's, from a 4-bit engine. At step 2 both sides have moved on."""
    trainer, records = AutoModelForCausalLM.from_pretrained(tiny_moe).requires_grad_(False), []
    for step in (1, 2):
        engine = copy.deepcopy(trainer)
        for weight in engine.parameters():
            weight.copy_(quantize(weight, "int4") if weight.dim() > 1 else weight)
        rollouts = generate(engine, [[7 + row % 4, 4] for row in range(64)], 3, seed=step)
        for rollout, log_probs in zip(rollouts, score(trainer, rollouts), strict=True):
            advantage = rollout.token_ids[2] % 2 - 0.5
            records.append(capture_record(rollout, log_probs.tolist(), step=step, advantage=advantage))
        trainer.lm_head.weight.copy_(torch.roll(trainer.lm_head.weight, 1, 0))
    write_capture(path := tmp_path_factory.mktemp("ranking") / "capture.jsonl", records)
    return path


def test_a_model_ranks_the_candidates_by_their_gradient(capture, tiny_moe, capsys):
    command = ["calibrate", str(capture), "--model", str(tiny_moe), "--step=1", "--force"]
    assert main([*command, "--json"]) == 0
    ranking = json.loads(capsys.readouterr().out)["ranking"]
    errors = {row["name"]: row["error"] for row in ranking["rows"]}
    assert ranking["sequences"] == 64 and list(errors.values()) == sorted(errors.values())
    assert errors["tis 2"] < errors["none"] and any("rejection" in name for name in errors)
    assert main(command) == 0
    lines = capsys.readouterr().out.splitlines()
    assert any("gradient error" in line for line in lines) and lines[-1].startswith("++tim.")


@pytest.mark.parametrize("step, message", [([], "differ from the trainer's at step 2"), (["--step=9"], "step 9 has 0")])
def test_a_model_from_another_step_is_refused(capture, tiny_moe, capsys, step, message):
    assert main(["calibrate", str(capture), "--model", str(tiny_moe), "--force", *step]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("absent", [True, False], ids=["absent", "not finite"])
def test_rows_that_cannot_vouch_for_the_model_are_left_out(capture, tiny_moe, tim, tmp_path, absent):
    records = list(map(json.loads, capture.read_text().splitlines()))
    for record in records[8:]:
        record["trainer_log_probs"] = None if absent else [None] * len(record["mask"])
    command = ("calibrate", save(tmp_path / "capture", records), "--model", tiny_moe, "--force")
    assert tim(*command)[1]["ranking"]["sequences"] == 8
    assert "step 2 has 0" in tim(*command, "--step=2")[1]


@pytest.mark.parametrize("truncation", [{"top_k": 3}, {"top_p": 0.95}])
def test_the_right_model_is_not_blamed_for_replayed_sampling_sets(tiny_moe, tim, tmp_path, truncation):
    model = AutoModelForCausalLM.from_pretrained(tiny_moe).requires_grad_(False)
    rollouts = generate(model, [[7, 4]] * 8, 3, sampling_replay=True, **truncation)
    pairs = zip(rollouts, score(model, rollouts), strict=True)
    records = [capture_record(rollout, scores.tolist(), advantage=1, **truncation) for rollout, scores in pairs]
    assert "sampling_replay" in tim("calibrate", save(tmp_path / "capture", records), "--model", tiny_moe)[1]
