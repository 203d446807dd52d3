"""`guard: stop` in each of veRL's other trainers: a lost sync is repaired, a broken one stops it, and it resumes."""

import re
import shlex

import pytest

from tests.runs.test_entry_points import SEPARATE
from tests.training import ACTOR, PROMPTS, train
from tim_plugin.data.record import read_record, record_files
from tim_plugin.errors import StoppedError

pytestmark = [pytest.mark.slow, pytest.mark.sweep]
STOPS = "+tim=auto", "++tim.guard=stop", f"{ACTOR}.optim.lr=5e-3", f"{ACTOR}.entropy_coeff=0.01"
APART = *(override for override in SEPARATE if "tim" not in override.partition("=")[0]), *STOPS
FULLY_ASYNC = (
    "data.train_batch_size=0",
    "async_training.trigger_parameter_sync_step=1",
    "async_training.staleness_threshold=0.5",
    f"rollout.total_rollout_steps={12 * PROMPTS}",
)
TRAINERS = {
    "older": (None, [*STOPS, "trainer.use_v1=false"]),
    "colocate_async": (None, [*STOPS, "trainer.v1.trainer_mode=colocate_async"]),
    "one step off": ("verl.experimental.one_step_off_policy.main_ppo", APART),
    "fully async": ("verl.experimental.fully_async_policy.fully_async_main", [*APART, *FULLY_ASYNC]),
}


def stopped(folder, model, overrides, main=None):
    faults = {"LOST_SYNCS": "2", "BROKEN_FROM": "3"}
    options = {"watchers": ["broken_sync"], "env": faults, "fails": StoppedError.exit_code}
    return train(folder, model, *overrides, steps=6, main=main, **options)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_it_saves_and_resumes(tmp_path, tiny_moe, trainer):
    main, overrides = TRAINERS[trainer]
    run = stopped(tmp_path, tiny_moe, overrides, main)
    record = read_record(record_files(tmp_path / "checkpoints"), [])
    assert [(incident.first_step, incident.state) for incident in record.incidents] == [(3, "repaired"), (4, "open")]
    saved = 2 if trainer == "one step off" else 3  # whose sync comes before its step's update
    assert record.checkpoints == {saved: True}
    (tmp_path / "again").mkdir()
    resume = shlex.split(re.search(r"resume with (.*)", run.log)[1])
    resumed = train(tmp_path / "again", tiny_moe, *overrides, *resume, steps=6, main=main, watchers=())
    assert min(read_record(record_files(tmp_path / "again" / "checkpoints"), []).series("k3")) == saved + 1
    assert "tim | incidents: none" in resumed.log


def test_under_bypass_the_faulty_update_is_saved_but_never_resumed_from(tmp_path, tiny_moe):
    run = stopped(tmp_path, tiny_moe, [*STOPS, "++tim.bypass=true", "trainer.save_freq=2"])
    folder = tmp_path / "checkpoints"
    assert read_record(record_files(folder), []).checkpoints == {2: True, 4: False}
    assert (folder / "latest_checkpointed_iteration.txt").read_text() == "2"
    assert f"trainer.resume_from_path={folder / 'global_step_2'}" in run.log
