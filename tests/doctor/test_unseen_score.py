"""How the blind benchmark counts an answer."""

import pytest

from benchmarks.doctor.unseen.labels import Label
from benchmarks.doctor.unseen.score import outcomes

FAULT = Label("a/b#1", "engine", ["right"], "model", [])
CONTROL = Label("control", None, [], "model", [])


def answer(*findings):
    return {"healthy": not findings, "findings": [{"cause": cause, "side": side} for cause, side in findings]}


@pytest.mark.parametrize(
    ("label", "given", "expected"),
    [
        (FAULT, answer(("right", "engine")), ["named"]),
        (FAULT, answer(("right", None)), ["named"]),
        (FAULT, answer(("right", "trainer")), ["wrong side"]),
        (FAULT, answer(("right", "engine"), ("other", "trainer")), ["named", "wrong side", "wrong cause"]),
        (FAULT, answer(("other", "engine"), ("right", "engine")), ["wrong cause"]),
        (FAULT, answer(("unknown", "engine")), ["unknown, with the right side"]),
        (FAULT, answer(("unknown", "unknown")), ["unknown, with no side"]),
        (FAULT, answer(("unknown", "trainer")), ["wrong side"]),
        (FAULT, answer(), ["called healthy"]),
        (FAULT, {"exit_code": 3}, ["no answer"]),
        (CONTROL, answer(), []),
        (CONTROL, answer(("unknown", None)), ["controls not called healthy"]),
        (CONTROL, answer(("other", "engine")), ["controls with a cause named", "controls not called healthy"]),
    ],
)
def test_an_answer_counts_in_the_right_totals(label, given, expected):
    assert outcomes(label, given) == expected
