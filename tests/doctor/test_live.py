"""The live diagnosis on Hugging Face models in this process. tests/engines/test_live.py has the real runs."""

import copy
import functools
import random
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from tests.doctor.records import causes, noisy, save
from tests.doctor.test_search import hides_an_id, sample
from tests.fixtures.doctor import live, models
from tests.fixtures.doctor.faults import HEALTHY
from tests.fixtures.doctor.reported import EARLY, LATE
from tests.fixtures.doctor.system import Side, System
from tests.training import captures, diagnoses
from tim_plugin import TimError
from tim_plugin.cli import main
from tim_plugin.config import parse_config
from tim_plugin.data.findings import Finding
from tim_plugin.data.run_info import RunInfo
from tim_plugin.doctor.live.models import ModelEngine, ModelTrainer
from tim_plugin.errors import BrokenJobError
from tim_plugin.guard.live import LiveJob
from tim_plugin.hf.settings import read_settings
from tim_plugin.run import Run

STEPS = 60
CASES = {case.name: case for case in (*EARLY, *LATE)}
QUICK = [
    "backend skips the logit scale",
    "residual multiplier missing",
    "RoPE's factor stays at 8",
    "dropout while scoring",
    "log-probs after top-p",
    "trainer skips the temperature",
    "packed rows see each other",
    "a wrong RoPE kernel",
    "router bias loaded in bf16",
]


def system(name=None, model="llama", **settings):
    if name:
        return live.planted(CASES[name], 0, STEPS)
    return System(live.trained(model, STEPS), random.Random(0), **settings)


@pytest.mark.parametrize("name", QUICK)
def test_a_reported_fault_is_named_with_its_side(tmp_path, name):
    found = live.diagnose(system(name), tmp_path, hides=True)
    assert live.grade(CASES[name], found) == "right"
    assert len(found.findings) == 1
    assert found.split[0].source in ("the fault", "sampling settings")


@pytest.mark.parametrize("healthy", [HEALTHY[0], HEALTHY[1], HEALTHY[-1]], ids=lambda each: each.name)
@pytest.mark.parametrize("model", ["llama", "deepseek_v3"])
def test_a_healthy_run_has_no_cause_and_its_parts_add_up(tmp_path, model, healthy):
    healthy.inject(run := system(model=model))
    found = live.diagnose(run, tmp_path)
    assert not found.findings and found.location.module is None and not found.settings
    assert sum(part.k3 for part in found.split) == pytest.approx(found.k3)


def test_the_head_s_key_lowers_k3_as_promised(tmp_path):
    checkpoints, key = live.trained("llama", STEPS), "++tim.fp32_lm_head=true"
    before = live.diagnose(live.with_key(checkpoints, "", 0), tmp_path)
    after = live.diagnose(live.with_key(checkpoints, key, 0), tmp_path, fp32_lm_head=True)
    assert before.split[0].fix == key and after.k3 < before.k3 / 2
    assert 1 / 2 < after.k3 / before.split[0].expected < 2
    assert key not in [part.fix for part in after.parts]


def test_lag_is_a_part_and_no_fault(tmp_path):
    found = live.diagnose(system(replica_version=0, declares_versions=True), tmp_path)
    current = live.diagnose(system(), tmp_path)
    assert not found.findings and found.split[0].source == "weight lag"
    assert 1 / 2 < found.split[0].expected / current.k3 < 2


def test_foreign_code_in_the_trainer_leaves_the_side_open(tmp_path):
    def doubled(model):
        model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: 2 * output)

    [finding] = live.diagnose(system(trainer=Side(edits=[doubled])), tmp_path).findings
    assert (finding.cause, finding.side) == ("unknown", "unknown")
    assert finding.module == "model.layers.1.mlp"
    assert "doubled" in finding.evidence


def test_dropout_that_wrecks_one_pass_is_not_taken_for_anything_else(tmp_path):
    """As when it hits a pretrained model's largest activation. Here that befalls each row that is run alone."""

    def unlucky(model):
        def hook(_, __, output):
            return torch.dropout(output, 0.95 if len(output) == 1 else 0.05, True)

        model.model.layers[0].mlp.register_forward_hook(hook)

    torch.manual_seed(0)
    found = live.diagnose(system(trainer=Side(edits=[unlucky])), tmp_path)
    assert [(finding.cause, finding.side) for finding in found.findings] == [("dropout", "trainer")]
    assert any(gap.startswith("every other cause") for gap in found.untested)
    assert not found.split
    assert found.location is None


def test_a_trainer_that_masks_the_pad_id_is_held_against_plain_inputs(tmp_path):
    [finding] = live.diagnose(system(trainer=Side(edits=[hides_an_id])), tmp_path).findings
    assert (finding.cause, finding.side, finding.basis) == ("attention_mask", "trainer", "live")


def test_so_is_one_whose_mask_was_built_before_its_own_code(tmp_path, dense):
    job = Job(tmp_path, System(dense, random.Random(0)), steps=1)
    job.step(1, live.as_rollouts(sample(dense, trainer=[hides_an_id]), has_routes=False))
    [finding] = diagnoses(tmp_path)[0]["findings"]
    assert (finding["cause"], finding["side"], finding["setting"]) == ("attention_mask", "trainer", "pad_token_id=97")


def test_a_decode_that_reads_a_moved_weight_is_not_hidden_by_the_routes_that_it_gives(tmp_path):
    def garbled_in_decode(model):
        def hook(_, __, output):
            return 3 * output.flip(-1) if output.shape[1] == 1 else output

        model.model.layers[0].self_attn.o_proj.register_forward_hook(hook)

    run = system(model="deepseek_v3", engine=Side(edits=[garbled_in_decode]), records_routes=True, replays_routes=True)
    assert [(finding.cause, finding.side) for finding in live.diagnose(run, tmp_path).findings] == [
        ("decode", "engine")
    ]


def test_a_sync_s_proof_stands_though_the_experiments_find_nothing(tmp_path):
    job = Job(tmp_path, system(rows=4), steps=1)
    job.run.guard.syncs.report([Finding("stale_weights", "engine", 1, "It holds version 1.", "Repair it.", "proof")], 0)
    job.step(1)
    assert [finding["cause"] for finding in diagnoses(tmp_path)[0]["findings"]] == ["stale_weights"]


def test_a_few_tokens_get_no_split(tmp_path):
    found = live.diagnose(system(tokens=1, rows=8), tmp_path)
    assert not found.split
    assert any("too few" in gap for gap in found.untested)


class Job:
    """A `Run` over a system's models."""

    def __init__(self, folder, system, guard="warn", **diagnose):
        self.system, self.opened = system, 0
        self.engine = ModelEngine(system.engine.load(system.checkpoints))
        self.trainer = ModelTrainer(system.trainer.load(system.checkpoints))
        block = {"guard": guard, "diagnose": diagnose, "capture": {"dir": str(folder)}, "token_passthrough": False}
        config = parse_config(block)
        self.run = Run(config, RunInfo(**system.configured, max_lag=0), "tokens", folder)
        self.diagnoser = self.run.allow_diagnosis(self.open)

    def open(self, _):
        self.opened += 1
        declared = read_settings(self.system.checkpoints.versions[-1].config)
        return LiveJob(self.engine, self.trainer, declared, (torch.bfloat16, torch.bfloat16))

    @functools.cached_property
    def batch(self):
        return live.as_rollouts(self.system.run(), has_routes=False)

    def step(self, number, batch=None):
        self.run.before_update(batch or self.batch, number)
        self.run.end_step()
        self.run.close()


def test_named_steps_and_requests(tmp_path):
    job = Job(tmp_path, system(rows=4), steps=[2], rows=2)
    for step in range(1, 6):
        if step == 4:
            (tmp_path / "diagnose").touch()
        job.step(step)
    assert [each["step"] for each in diagnoses(tmp_path)] == [2, 4] and not (tmp_path / "diagnose").exists()


def test_an_anomaly_is_diagnosed_once_and_the_doctor_reads_that_with_no_model(tmp_path, capsys, tim):
    job = Job(tmp_path, system("backend skips the logit scale"), on_anomaly=True)
    for step in (1, 2):
        job.step(step)
    log = capsys.readouterr().err
    assert job.opened == 1 and "Cause: logit_scale, in the engine." in log
    assert log.count("Likely cause: logit_scale") == 2 and "cause: temperature" not in log
    for path in (tmp_path, *tmp_path.glob("anomalies/*-0000001-*")):
        code, result = tim("doctor", path)
        assert (code, causes(result), result["findings"][0]["side"]) == (1, ["logit_scale"], "engine")
        assert "at step 1" in result["findings"][0]["evidence"] and result["live"]["split"]
    assert tim("doctor", tmp_path)[1]["rows"] == 32, "the diagnosis's rows were counted again"
    row = next(each for each in captures(tmp_path / "anomalies") if "experiments" in each)
    scored = [pair for pair in zip(row["experiments"]["alone"], row["trainer_log_probs"], strict=True) if pair[0]]
    assert scored and all(again == pytest.approx(recorded, abs=0.1) for again, recorded in scored)


@pytest.mark.parametrize(
    ("guard", "diagnose", "opened"),
    [("warn", {}, 0), ("stop", {}, 1), ("stop", {"on_anomaly": False}, 0), ("warn", {"on_anomaly": False}, 0)],
)
def test_by_default_an_anomaly_is_diagnosed_only_if_it_ends_the_run(tmp_path, guard, diagnose, opened):
    job = Job(tmp_path, system("backend skips the logit scale"), guard, **diagnose)
    with pytest.raises(TimError, match="found an anomaly") if guard == "stop" else nullcontext():
        job.step(1)
    assert job.opened == opened
    assert list(tmp_path.glob("anomalies/anomaly-*"))


@pytest.mark.parametrize(("every", "expected"), [(1, 8), (2, 13), (97, 7)], ids=["lasting", "flickering", "rare"])
def test_diagnoses_back_off_over_ten_thousand_steps(tmp_path, every, expected):
    diagnoser = Job(tmp_path, system(rows=4), on_anomaly=True).diagnoser
    steps = range(1, 10_001, every)
    assert sum(diagnoser.wants_anomaly(step, "unknown", False, False) for step in steps) == expected


def test_a_run_without_the_recompute(tmp_path, tim):
    job = Job(tmp_path, system("log-probs before the temperature"), steps=1)
    job.step(1, replace(job.batch, old_log_probs=None))
    assert causes(tim("doctor", tmp_path)[1]) == ["temperature"]


def test_weights_modes_and_the_random_state_stay_as_they_were(tmp_path):
    job = Job(tmp_path, system("dropout while scoring"), steps=1)
    job.trainer.model.train()
    held, batch = (job.engine.model, job.trainer.model), job.batch
    weights, state = [copy.deepcopy(each.state_dict()) for each in held], torch.get_rng_state()
    job.step(1, batch)
    assert diagnoses(tmp_path)[0]["findings"][0]["cause"] == "dropout"
    assert torch.get_rng_state().equal(state) and all(each.training for each in job.trainer.model.modules())
    torch.testing.assert_close([each.state_dict() for each in held], weights, rtol=0, atol=0)
    assert not any(each._forward_hooks or "forward" in vars(each) for each in job.engine.model.modules())


@pytest.mark.parametrize("broken", ["engine.prefill", "engine.decode", "trainer.run", "trainer.project", "open"])
def test_an_error_is_told_and_training_goes_on(tmp_path, capsys, broken):
    def fail(*_):
        raise RuntimeError("out of memory")

    job = Job(tmp_path, system(rows=4), steps=1)
    if broken == "open":
        job.diagnoser._open_job = fail
    else:
        setattr(getattr(job, broken.split(".")[0]), broken.split(".")[1], fail)
    job.step(1)
    output = "".join(capsys.readouterr())
    assert "out of memory" in output and "Cause:" not in output
    assert all(each["untested"] for each in diagnoses(tmp_path))


def test_no_call_follows_the_first_error(tmp_path):
    job = Job(tmp_path, system(rows=4), steps=1)
    job.engine.prefill = Mock(side_effect=RuntimeError("out of memory"))
    job.trainer.settings = job.trainer.run = Mock()
    job.step(1)
    assert (job.engine.prefill.call_count, job.trainer.run.call_count) == (1, 0)


@pytest.mark.parametrize(
    ("guard", "diagnose", "error", "reason"),
    [("warn", {"steps": 1}, BrokenJobError, "since rank 1 is stuck"), ("stop", {}, TimError, "found an anomaly")],
)
def test_a_job_that_cannot_be_restored_ends_with_the_reason(tmp_path, guard, diagnose, error, reason):
    job = Job(tmp_path, system("backend skips the logit scale"), guard, **diagnose)
    job.trainer.run = Mock(side_effect=BrokenJobError("rank 1 is stuck"))
    with pytest.raises(error, match=reason):
        job.step(1)


def test_it_stops_when_its_time_is_up(tmp_path, capsys):
    Job(tmp_path, system(rows=4), steps=1, seconds=1e-9).step(1)
    output = capsys.readouterr().out
    assert "could not be finished" in output and "tim.diagnose.seconds" in output and "No fault" not in output


def test_bad_keys_and_a_damaged_diagnosis_are_named(tmp_path, tim):
    with pytest.raises(TimError, match=r"tim\.diagnose\.steps\.0 is 0"):
        parse_config({"diagnose": {"steps": [0]}})
    records = noisy()
    records[0]["diagnosis"] = {"step": 1, "k3": 0.1, "split": [{"source": "x", "k3": "much", "fix": "", "expected": 0}]}
    code, error = tim("doctor", save(tmp_path / "a.jsonl", records))
    assert code == 2 and "line 1: diagnosis.split.0.k3 is 'much'" in error


def test_the_summary_shows_the_split_and_the_layers(tmp_path, capsys):
    live.diagnose(system("a wrong RoPE kernel"), tmp_path)
    capsys.readouterr()
    assert main(["doctor", str(tmp_path)]) == 1
    output = capsys.readouterr().out
    assert output.startswith("A gap that I cannot explain.") and "comes from:" in output
    assert "layer 0    ########|#" in output and "model.layers.0.self_attn" in output


def test_routes_that_older_weights_chose_are_no_fault(tmp_path):
    routed = {"model": "deepseek_v3", "records_routes": True, "replays_routes": True}
    lagging = system(engine=Side(version=0), declares_versions=True, **routed)
    oldest = copy.deepcopy(lagging.checkpoints.versions[0])
    for layer in oldest.model.layers:
        layer.mlp.gate.weight.data.neg_()
    lagging.checkpoints = replace(lagging.checkpoints, versions=[oldest, *lagging.checkpoints.versions[1:]])
    found = live.diagnose(lagging, tmp_path)
    assert not found.findings and found.split[0].source == "weight lag"


def test_another_anomaly_right_after_one_is_diagnosed_anew(tmp_path):
    job = Job(tmp_path, system("backend skips the logit scale"), on_anomaly=True)
    job.step(1)
    job.step(2, replace(job.batch, rollout_log_probs=job.batch.old_log_probs.roll(1, 1)))
    assert [each["step"] for each in diagnoses(tmp_path)] == [1, 2]


def test_updates_that_the_engine_s_rounding_loses(tmp_path):
    def rounded(model):
        for weight in model.parameters():
            weight.data = weight.data.bfloat16().float()

    def updated(model):
        ids = torch.tensor([[1, *models.passage(random.Random(seed), 63)] for seed in range(16)])
        with torch.enable_grad():
            model.requires_grad_(True)(ids, labels=ids).loss.backward()
        for weight in model.parameters():
            weight.data -= weight.data.abs() * weight.grad.sign() / 2**9

    run = system(engine=Side(edits=[rounded]), trainer=Side(torch.float32, edits=[rounded, updated]))
    [finding] = live.diagnose(run, tmp_path).findings
    assert (finding.cause, finding.side, finding.suspects) == ("unknown", "unknown", ("precision",))
