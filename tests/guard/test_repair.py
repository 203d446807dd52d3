"""Repairs, notices and checkpoints in a `Run`. tests/engines/test_repair.py has whole runs."""

import json
import threading
import time

import pytest
import torch

from tests.doctor.records import noisy
from tests.guard import test_derived as derived
from tests.guard.test_batches import rollouts_of, step
from tests.guard.test_record import recorded
from tim_plugin import TimError, fingerprint, record_start
from tim_plugin.cli import main
from tim_plugin.config import parse_config
from tim_plugin.config.recipes import load_recipes
from tim_plugin.data.run_info import RunInfo
from tim_plugin.guard import notices
from tim_plugin.guard.weights.fingerprints import of_engine
from tim_plugin.guard.weights.refresh import refresh_copies
from tim_plugin.run import Run


class Job:
    """A model behind a sync. `is_lost(version, delivery)` says which deliveries never arrive."""

    def __init__(self, folder, is_lost=lambda *_: False, **block):
        self.run = Run(parse_config(block), RunInfo(1.0), "tokens", folder)
        self.model = derived.build()
        self.is_lost = is_lost
        self.forward = lambda mixer: None
        self.deliveries = []
        self.resets = 0
        self.joins = None
        self.version = 0

    def resend(self, with_base=True):
        self.deliveries.append(self.version)
        weights = derived.weights(self.version)
        if not self.is_lost(self.version, self.deliveries.count(self.version)):
            self.model.load_state_dict(weights, strict=False)
        return fingerprint(weights), self.read()

    def read(self):
        if self.joins is not None:
            refresh_copies(self.model, self.joins)
        return {"engine 0": [of_engine(self.model)]}

    def refresh_copies(self, joins):
        self.joins = joins
        return self.read()

    def reset_prefix_cache(self):
        self.resets += 1

    def train(self, steps, saves=()):
        """The guard's metrics at each step."""
        reports = []
        for number in steps:
            self.version = number - 1
            self.run.guard.syncs.check(*self.resend(), self.version, self)
            self.forward(self.model.mixer)
            reports.append(step(self.run, noisy(seed=number), number))
            if number in saves:
                self.run.guard.checkpoints.add(number)
        self.run.close()
        return {name: [report[f"tim/guard/{name}"] for report in reports] for name in ("repairs", "status", "errors")}


def states(folder):
    return [(incident.first_step, incident.last_step, incident.state) for incident in recorded(folder).incidents]


def test_only_monitor_has_it_off():
    assert [load_recipes(name).repair for name in ("monitor", "dense", "tis")] == [False, True, True]


@pytest.mark.parametrize("losses", [1, 3])
def test_a_lost_sync_is_sent_again_until_it_lands_and_stops_no_run(tmp_path, capsys, losses):
    job = Job(tmp_path, lambda version, delivery: version == 2 and delivery <= losses, guard="stop")
    metrics = job.train(range(1, 6), saves=[4])
    assert metrics["repairs"] == [0, 0, 1, 0, 0]
    assert metrics["status"] == [0] * 5
    assert job.deliveries.count(2) == losses + 1
    assert job.resets == 1
    assert states(tmp_path) == [(3, 3, "repaired")]
    assert recorded(tmp_path).checkpoints == {4: True}
    printed = capsys.readouterr()
    assert printed.err.index("Incident opens at step 3") < printed.err.index("Incident repaired at step 3")
    assert "incidents: 1 repaired (stale_weights at step 3)" in printed.out
    assert main(["doctor", str(tmp_path), "--json"]) == 0
    assert [incident["state"] for incident in json.loads(capsys.readouterr().out)["incidents"]] == ["repaired"]


def test_a_repair_that_does_not_take_is_tried_ever_less_often(tmp_path):
    job = Job(tmp_path, lambda version, _: version >= 1)
    metrics = job.train(range(1, 21))
    resent = {version: count - 1 for version in range(20) if (count := job.deliveries.count(version)) > 1}
    assert resent == {1: 3, 2: 1, 4: 1, 8: 1, 16: 1}
    assert metrics["status"] == [0] + [2] * 19
    assert not any(metrics["repairs"])


def test_a_late_repair_does_not_clear_the_batches_before_it(tmp_path, capsys):
    job = Job(tmp_path, lambda version, delivery: version == 2 or (version, delivery) == (3, 1))
    metrics = job.train(range(1, 6), saves=[2, 3, 5])
    assert metrics["status"] == [0, 0, 2, 0, 0]
    assert states(tmp_path) == [(3, 3, "passed"), (4, 4, "repaired")]
    assert recorded(tmp_path).checkpoints == {2: True, 3: False, 5: False}
    printed = capsys.readouterr()
    assert "Incident ends: stale_weights, at step 3" in printed.err
    assert "verdict: Mismatch" in printed.out
    assert "global_step_2 is the latest" in printed.out


@pytest.mark.parametrize(("resumed_from", "is_sound"), [(2, True), (3, False)])
def test_a_resumed_run_is_as_sound_as_its_checkpoint(tmp_path, resumed_from, is_sound):
    Job(tmp_path, lambda version, _: version == 2).train(range(1, 5), saves=[2, 3])
    Job(tmp_path).train(range(resumed_from + 1, 7), saves=[6])
    assert recorded(tmp_path).checkpoints[6] == is_sound


def test_a_false_alarm_does_not_keep_a_lost_sync_beside_it_from_being_sent_again(tmp_path):
    job = Job(tmp_path, lambda version, delivery: version in (6, 10, 11) and delivery == 1)
    load = job.model.load_state_dict
    job.model.load_state_dict = lambda weights, strict: load(weights | {"mixer.attn_sink": torch.ones(64)}, strict)
    job.train(range(1, 14))
    assert [job.deliveries.count(version) > 1 for version in (5, 6, 8, 10, 11, 12)] == [0, 1, 0, 1, 1, 0]


def test_a_repair_that_raises_ends_no_run_and_is_not_called_proved(tmp_path):
    def is_lost(version, delivery):
        if delivery > 1:
            raise torch.OutOfMemoryError
        return version == 1

    metrics = Job(tmp_path, is_lost).train(range(1, 4))
    assert metrics == {"repairs": [0, 0, 0], "status": [0, 2, 0], "errors": [0, 3, 0]}


def keep_merged(mixer):
    vars(mixer).setdefault("_merged_conv_weight", mixer.merged())


@pytest.mark.parametrize("warms_up", [False, True])
def test_a_stale_copy_is_refreshed_in_place_from_then_on_with_no_sync(tmp_path, warms_up):
    job = Job(tmp_path)
    job.forward = keep_merged
    if warms_up:
        keep_merged(job.model.mixer)
        record_start(job.model, graphs=True)
    metrics = job.train(range(1, 7))
    assert sum(metrics["repairs"]) == 1
    assert not any(metrics["status"])
    assert job.deliveries == list(range(6))
    assert torch.equal(job.model.mixer._merged_conv_weight, job.model.mixer.merged())


def test_a_copy_in_another_order_is_never_overwritten(tmp_path):
    job = Job(tmp_path)
    job.forward = lambda mixer: vars(mixer).setdefault("o_weight_t", mixer.o_proj.weight.T.contiguous())
    metrics = job.train(range(1, 6))
    assert metrics["status"][-1] == 2
    assert torch.equal(job.model.mixer.o_weight_t, derived.weights(0)["mixer.o_proj.weight"].T.bfloat16())


def test_a_second_sync_does_not_make_a_copy_that_is_rebuilt_in_time_look_stale(tmp_path):
    def rebuild(mixer):
        keep_merged(mixer)
        mixer._merged_conv_weight = mixer.merged()

    job = Job(tmp_path, lambda version, delivery: (version, delivery) == (3, 1))
    job.forward = rebuild
    assert job.train(range(1, 7))["status"] == [0] * 6
    assert job.joins is None


def shift(record):
    record["rollout_log_probs"][4:] = record["rollout_log_probs"][3:-1]


def fill(record):
    record["rollout_log_probs"][5:] = [0.0] * len(record["rollout_log_probs"][5:])


def cut_off(record):
    record["rollout_log_probs"][-3:] = [0.0] * 3


@pytest.mark.parametrize(
    ("spoil", "count", "block", "is_left_out"),
    [
        (shift, 1, {"guard": "stop"}, True),
        (shift, 24, {}, True),
        (fill, 2, {}, True),
        (shift, 1, {"repair": False}, False),
        (shift, 1, {"corrections": {}}, False),
        (shift, 60, {}, False),
        (cut_off, 2, {}, False),
    ],
)
def test_a_few_corrupt_rows_are_left_out(tmp_path, spoil, count, block, is_left_out):
    records = noisy(200)
    corrupt = list(range(1, 200, 3))[:count]
    for row in corrupt:
        spoil(records[row])
    run = Run(parse_config({"corrections": {"tis": {}}, **block}), RunInfo(1.0), "tokens", tmp_path)
    weights = run.before_update(rollouts_of(records), 1)
    metrics = run.end_step()
    assert [row for row, values in enumerate(weights) if not values.any()] == corrupt * is_left_out
    assert metrics["tim/guard/rows_left_out"] == count * is_left_out
    assert metrics["tim/guard/status"] == (0 if is_left_out else 2)
    assert states(tmp_path) == [(1, 1, "repaired" if is_left_out else "open")]


calls = []
released = threading.Event()


def hang_at_first(incident):
    calls.append(incident["state"])
    if len(calls) == 1:
        released.wait(30)


async def awaited(incident):
    calls.append(incident["state"])


@pytest.mark.parametrize("name", ["hang_at_first", "awaited"])
def test_the_user_s_function_hears_of_each_change_and_holds_nothing_up(tmp_path, monkeypatch, name):
    monkeypatch.setattr(notices, "_CALL_SECONDS", 0.2)
    calls.clear()
    released.clear()
    job = Job(
        tmp_path,
        lambda version, delivery: (version, delivery) == (1, 1) or version == 3,
        on_incident=f"{__name__}:{name}",
    )
    started = time.monotonic()
    job.train(range(1, 6))
    assert time.monotonic() - started < 30
    released.set()
    assert calls == ["open", "repaired", "open", "passed"]


@pytest.mark.parametrize(
    ("reference", "problem"),
    [("page", "Name your function"), ("missing.py:page", "failed to load"), ("json:nothing", "has no function")],
)
def test_a_function_that_cannot_be_called_is_refused(reference, problem):
    with pytest.raises(TimError, match=problem):
        notices.load_hook(reference)
