"""Trajectories whose turns were sampled at different temperatures, as the proxy records them."""

import pytest
import torch

from tests.doctor.records import save
from tests.doctor.test_diagnosis import examine, found, run
from tim_plugin import TimError
from tim_plugin.doctor.readers import read_rows
from tim_plugin.doctor.readers.turns import by_settings


def in_two_turns(dense):
    """Both sides score the second half of each answer at 0.5."""
    model = dense.versions[-1]
    records = []
    for record in run(dense):
        ids = torch.tensor(record["token_ids"])
        start = record["mask"].index(1)
        middle = (start + len(ids)) // 2
        temperatures = torch.where(torch.arange(1, len(ids)) < middle, 1.0, 0.5)[:, None]
        with torch.no_grad():
            logits = model(ids[None]).logits[0, :-1]
        log_probs = [None, *(logits / temperatures).log_softmax(-1).gather(1, ids[1:, None])[:, 0].tolist()]
        turns = [
            {"start": start, "end": middle, "temperature": 1.0},
            {"start": middle, "end": len(ids), "temperature": 0.5},
        ]
        scores = {"rollout_log_probs": log_probs, "trainer_log_probs": None}
        records.append(record | scores | {"temperature": None, "sampling": turns})
    return records


def test_a_turn_is_rescored_at_its_own_temperature_and_the_others_are_called_untested(dense):
    records = in_two_turns(dense)
    assert found(examine(records, dense)), "read as one row, it would be blamed"
    diagnosis = examine([part for record in records for part, _, _ in by_settings((record, "", {}))], dense)
    assert not diagnosis.findings
    assert any("the same sampling settings" in note for note in diagnosis.notes)


@pytest.mark.parametrize("turns", [7, [{"start": 0, "end": 9}], [{"start": 0, "end": 1, "top_k": []}]])
def test_turns_that_make_no_sense_are_refused(tmp_path, turns):
    record = {"token_ids": [1, 2], "mask": [0, 1], "rollout_log_probs": [None, -1], "sampling": turns}
    with pytest.raises(TimError, match="line 1: sampling has"):
        list(read_rows(save(tmp_path / "capture.jsonl", [record]), []))
