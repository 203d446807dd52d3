"""Runs that learn for 40 steps on the real engines. Neither the guard nor the doctor may object."""

import json
from statistics import fmean

import pytest

from tests.engines.stacks import SGLANG, VLLM
from tests.engines.tiny_moe import write_model
from tests.training import ACTOR, ROLLOUT, SMALL, train
from tim_plugin.cli import main
from tim_plugin.data.record import read_record, record_files

pytestmark = [pytest.mark.slow, pytest.mark.sweep]
STEPS = 40


@pytest.mark.parametrize(
    ("stack", "overrides"),
    [(VLLM, ["+tim=auto"]), (SGLANG, ["+tim=auto", f"{ROLLOUT}.top_k=8", "++tim.sampling_replay=kept_set"])],
    ids=["vllm", "sglang"],
)
def test_a_run_that_learns_is_healthy(tmp_path, capsys, stack, overrides):
    write_model(model := tmp_path / "saved")
    settings = SMALL | {f"{ROLLOUT}.n": 8, f"{ACTOR}.optim.lr": 1e-3, "trainer.save_freq": STEPS - 1}
    overrides = [*overrides, "++tim.capture.dir=captures"]
    run = train(tmp_path, model, *overrides, steps=STEPS, settings=settings, stacks=[stack], watchers=[])
    rewards = run.metric("critic/score/mean")
    assert fmean(rewards[-5:]) > fmean(rewards[:5]) + 0.1
    assert run.metric("tim/guard/anomalies") == [0] * STEPS
    assert len(read_record(record_files(tmp_path / "checkpoints"), []).series("reward")) == STEPS
    checkpoint = tmp_path / "checkpoints" / f"global_step_{STEPS - 1}"
    for arguments in (["checkpoints"], ["captures"], ["captures", "--model", str(checkpoint)]):
        capsys.readouterr()
        code = main(["doctor", str(tmp_path / arguments[0]), *arguments[1:], "--json"])
        result = json.loads(capsys.readouterr().out)
        assert (code, result["findings"], result["incidents"]) == (0, [], [])
        assert not any("Neither side" in note for note in result["notes"])
