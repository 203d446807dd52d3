"""Faults are built into the benchmark's sampler and trainer, and the doctor gets only their capture."""

import copy
import json
import math
import random
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.generation import MinPLogitsWarper

from tests.doctor.records import causes, noisy, save
from tests.fixtures.doctor.examine import examine
from tests.fixtures.doctor.faults import FAULTS, HEALTHY
from tests.fixtures.doctor.models import UPDATES, Checkpoints
from tests.fixtures.doctor.system import Side, System
from tim_plugin.doctor.evidence import patterns
from tim_plugin.doctor.report import page, terminal
from tim_plugin.hf.precision import quantize

BY_NAME = {fault.name: fault for fault in (*FAULTS, *HEALTHY)}


def run(checkpoints, *names, **settings):
    system = System(checkpoints, random.Random(0), rows=8, tokens=24, **settings)
    for name in names:
        BY_NAME[name].inject(system)
    return system.run()


def found(diagnosis):
    return [(finding.cause, finding.side) for finding in diagnosis.findings]


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("trainer +1", "shift=-1"),
        ("second start token", "the start of the prompt"),
        ("last 12 padded", None),
        ("reported before 0.6", "temperature=1.00"),
        ("engine uses 0.87", "temperature=0.87"),
        ("configured {'top_k': 5}", "top_k=5"),
        ("repetition 1.3", "repetition_penalty=1.30"),
        ("1 behind", "version 3"),
        ("one replica of two", "version 2"),
        ("packs named", None),
        ("rope_theta 1000", "rope_theta"),
        ("4-bit weights", "int4"),
        ("presence 1.0", "presence_penalty=1.00"),
        ("frequency 0.4", "frequency_penalty=0.40"),
        ("configured {'top_p': 0.8, 'top_k': 20}", "top_p=0.8, top_k=20"),
        ("linear RoPE scaling", "rope_scaling"),
        ("decode one ahead", "position_ids"),
        ("packs unnamed", None),
        ("shards swapped", "model.layers.*.mlp.down_proj.weight"),
    ],
)
def test_rescoring_names_the_cause_the_side_and_the_setting(dense, name, setting):
    fault = BY_NAME[name]
    [finding] = examine(run(dense, name), dense).findings
    assert (finding.cause, finding.side, finding.setting) == (fault.cause, fault.side, setting)
    assert finding.share > 0.7
    assert fault.cause == "precision" or not re.search("correction|tis|calibrate", finding.fix)


@pytest.mark.parametrize(
    "name",
    [
        "engine -1",
        "answer encoded again",
        "last 3 padded",
        "overflow",
        "reported before 0.6",
        "unasked {'top_k': 7}",
        "packs named",
        "repetition 1.3",
    ],
)
def test_the_capture_alone_shows_faults_that_have_a_shape(dense, name):
    assert examine(run(dense, name), None).findings[0].cause == BY_NAME[name].cause


@pytest.mark.parametrize("variant", HEALTHY, ids=lambda variant: variant.name)
def test_rounding_declared_lag_and_settings_that_both_sides_share_are_healthy(dense, variant):
    records = run(dense, variant.name)
    expected = [("unknown", "unknown")] if variant.name == "async, all lag" else []  # where nothing could be checked
    assert found(examine(records, dense)) == found(examine(records, None)) == expected


def test_two_faults_are_both_named(dense):
    diagnosis = examine(run(dense, "trainer ignores 0.8", f"{UPDATES} behind"), dense)
    assert set(found(diagnosis)) == {("temperature", "trainer"), ("stale_weights", "engine")}
    assert 0.8 < sum(finding.share for finding in diagnosis.findings) <= 1


def test_permuted_experts_are_wrong_weights_and_a_router_that_differs_is_routing(moe):
    alone = Checkpoints(moe.architecture, moe.versions[-1:])
    assert found(examine(run(moe, "experts permuted"), alone)) == [("wrong_weights", "engine")]
    assert found(examine(run(moe, "router noise 1.0"), alone)) == [("routing", "trainer")]


def without_routes(records, but=0):
    """As a capture is thinned out to fit its budget."""
    return records[:but] + [record | {"routes": None, "routes_omitted": True} for record in records[but:]]


def test_a_thinned_capture_is_rescored_on_the_rows_that_have_routes(moe):
    records = without_routes(run(moe, "routes one token late"), but=6)
    [finding] = examine(records, Checkpoints(moe.architecture, moe.versions[-1:])).findings
    assert (finding.cause, finding.setting) == ("routing", "shift=1")


def test_a_healthy_capture_with_no_room_for_routes_names_no_cause_and_says_what_it_lacks(moe):
    records = without_routes(run(moe, records_routes=True, replays_routes=True))
    diagnosis = examine(records, Checkpoints(moe.architecture, moe.versions[-1:]))
    assert not diagnosis.findings
    assert any("no room" in each for each in diagnosis.untested)


def test_routes_that_are_replayed_a_token_late(moe):
    [finding] = examine(run(moe, "routes one token late"), Checkpoints(moe.architecture, moe.versions[-1:])).findings
    assert (finding.cause, finding.side, finding.setting) == ("routing", "trainer", "shift=1")


@pytest.mark.parametrize(
    ("setting", "named"),
    [("8-bit weights", "fp8_tensor"), ("fp8 KV cache", "kv_cache_dtype"), ("int8", "int8"), ("min_p", "min_p=0.1")],
)
def test_finer_roundings_and_min_p_are_reproduced_in_a_float32_run(dense, setting, named):
    def int8(model):
        for name, weight in model.named_parameters():
            if "proj" in name:
                weight.copy_(quantize(weight, "int8"))

    engine = Side(torch.float32, edits=[int8] * (setting == "int8"))
    if setting == "min_p":
        engine.processors.append(lambda logits, ids, _: MinPLogitsWarper(0.1)(ids, logits))
    records = run(dense, *{setting} & BY_NAME.keys(), engine=engine, trainer=Side(torch.float32))
    [finding] = examine(records, Checkpoints("qwen3", dense.versions[-1:])).findings
    assert (finding.side, finding.setting) == ("engine", named)


@pytest.mark.parametrize(
    ("cause", "noise"),
    [
        ("position_ids", lambda place: 0.6 * (place >= 30)),
        ("stale_prefix_cache", lambda place: 0.8 * 0.93**place),
        ("retokenized", lambda place: 0.6 * (place > 30)),
    ],
)
def test_where_in_a_row_the_gap_lies_makes_a_suspect_and_names_no_cause(cause, noise):
    records, rng = noisy(32, 60), np.random.default_rng(0)
    for record in records:
        record["mask"][30] = int(cause != "retokenized")
        for place in range(3, 63):
            record["trainer_log_probs"][place] = min(
                record["trainer_log_probs"][place] + rng.normal(0, noise(place)), 0
            )
    [finding] = examine(records, None).findings
    assert (finding.cause, finding.suspects[0], finding.basis) == ("unknown", cause, "pattern")


def test_a_shift_of_three_and_filler_of_any_one_value():
    shifted, filled = noisy(), noisy()
    for record in shifted:
        record["rollout_log_probs"][3:] = np.roll(record["rollout_log_probs"][3:], 3).tolist()
    filled[0]["rollout_log_probs"][15:] = [-1.0] * 12
    assert examine(shifted, None).findings[0].setting == "shift=-3"
    assert found(examine(filled, None)) == [("filler_log_probs", "engine")]


def test_at_most_16_rows_are_rescored_and_a_sample_is_searched_while_the_metrics_cover_all(dense, monkeypatch):
    monkeypatch.setattr(patterns, "_MOST_TOKENS", 500)
    diagnosis = examine(run(dense) * 5, Checkpoints("qwen3", dense.versions[-1:]))
    assert "of the 40 rows" in diagnosis.notes[0] and " in 16 rows" in diagnosis.notes[1]
    assert diagnosis.stats.sums["tokens"] == 40 * 24


def test_a_prefix_cache_that_survives_an_update_on_half_the_rows(dense):
    older = copy.deepcopy(dense.versions[0])
    for name, weight in older.named_parameters():
        weight *= 0.7 if "v_proj" in name else 1
    checkpoints = Checkpoints(dense.architecture, [older, *dense.versions[1:]])
    diagnosis = examine(run(checkpoints, "50% of rows"), checkpoints)
    assert found(diagnosis) == [("stale_prefix_cache", "engine")]
    assert diagnosis.findings[0].setting == "version 0"


def test_what_nothing_explains_is_unknown(dense):
    records, rng = run(dense), np.random.default_rng(0)
    for record in records:
        record["rollout_log_probs"] = [v and min(v + rng.normal(0, 0.7), -1e-3) for v in record["rollout_log_probs"]]
    assert found(examine(records, None)) == [("unknown", "unknown")]
    assert found(examine(records, dense)) == [("unknown", "engine")]


def test_an_engine_that_stays_at_step_0_is_seen_over_the_steps_and_matched_to_its_version(dense):
    records = []
    for version in (0, 3, 4):
        system = System(dense, random.Random(version), rows=8, tokens=24)
        system.engine.version, system.trainer.version = 0, version
        records += [record | {"step": version + 1} for record in system.run()]
    [finding] = examine(records, None).findings
    assert (finding.cause, finding.side, finding.suspects[0]) == ("unknown", "unknown", "stale_weights")
    [finding] = examine(records, dense).findings
    assert (finding.cause, finding.basis, finding.setting) == ("stale_weights", "rescoring", "version 0")
    # With the first checkpoint alone, a trainer that has moved on cannot be told from one that has gone wrong.
    [finding] = examine(records, Checkpoints("qwen3", dense.versions[:1])).findings
    assert (finding.cause, finding.side) == ("unknown", "unknown")
    assert "stale_weights" in finding.suspects


def test_declared_versions_may_lag_but_not_stand_still(tim, tmp_path):
    def capture(engine_version, **facts):
        steps = [
            noisy(2, noise=0.05, step=v + 1, trainer_version=v, weight_versions=[engine_version(v)] * 27, **facts)
            for v in range(3, 15)
        ]
        return tim("doctor", save(tmp_path / "capture", [record for step in steps for record in step]))[1]

    assert causes(capture(lambda version: version - 2)) == []
    assert tim("doctor", save(tmp_path / "capture", noisy(noise=0.05, step=9, weight_versions=[6] * 27)))[0] == 0
    assert causes(capture(lambda version: version - 2, max_lag=0)) == ["stale_weights"]
    assert "version 1 when the trainer is at version 14" in capture(lambda _: 1)["findings"][0]["evidence"]


def test_an_engine_that_never_gets_the_adapter(dense, tim, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    dense.versions[-1].save_pretrained(tmp_path / "base")
    torch.manual_seed(0)
    lora = LoraConfig(r=2, lora_alpha=1, target_modules=["v_proj"], init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), lora)
    adapted.save_pretrained(tmp_path / "adapter")
    system = System(Checkpoints("qwen3", [dense.versions[-1], adapted.merge_and_unload()]), random.Random(0), 8, 24)
    system.engine.version, system.trainer.version = 0, 1
    code, result = tim("doctor", save(tmp_path / "capture", system.run()), "--model", tmp_path / "adapter")
    assert (code, causes(result)) == (1, ["stale_weights"])
    assert result["findings"][0]["setting"].endswith("the base model without its adapter")


@pytest.mark.parametrize(("names", "expected"), [((), []), (("last 12 padded",), ["filler_log_probs"])])
def test_a_model_that_neither_side_matches_adds_nothing_to_the_capture(dense, names, expected):
    diagnosis = examine(run(dense, *names), Checkpoints("qwen3", dense.versions[:1]))
    assert [finding.cause for finding in diagnosis.findings] == expected
    assert "Neither side matches --model" in diagnosis.notes[-1]


@pytest.mark.parametrize(("names", "expected"), [((), []), (("engine uses 0.87",), [("temperature", "engine")])])
def test_the_model_stands_in_for_a_missing_trainer(dense, names, expected):
    diagnosis = examine([record | {"trainer_log_probs": None} for record in run(dense, *names)], dense)
    assert found(diagnosis) == expected
    assert diagnosis.stats.metrics["tim/k3"] > 0 and "stands in" in diagnosis.notes[0]


@pytest.mark.parametrize("copies", [1, 100])
def test_two_logits_reported_before_the_temperature(tim, tmp_path, copies):
    engine, trainer = ([None, *(torch.tensor([2.0, 0]) / t).log_softmax(0).tolist()] for t in (1, 0.5))
    assert [math.exp(t - r) for r, t in zip(engine[1:], trainer[1:], strict=True)] == pytest.approx(
        [1.115, 0.151], abs=1e-3
    )
    record = {"token_ids": [3, 0, 1], "mask": [0, 1, 1], "rollout_log_probs": engine, "trainer_log_probs": trainer}
    _, result = tim("doctor", save(tmp_path / "capture", [record | {"temperature": 0.5}] * copies))
    assert (causes(result), result["findings"][0]["side"]) == (["temperature"], "engine")


def test_a_few_tokens_that_every_row_repeats_show_no_temperature(tim, tmp_path):
    engine, trainer = [None, -0.9, -1.4, -2.0, -3.1], [None, -0.8, -1.45, -2.05, -3.4]
    record = {"token_ids": [3, 0, 1, 2, 4], "mask": [0, 1, 1, 1, 1]}
    record |= {"rollout_log_probs": engine, "trainer_log_probs": trainer}
    _, result = tim("doctor", save(tmp_path / "capture", [record] * 16))
    assert "temperature" not in causes(result)


def test_confident_zeros_are_not_filler(tim, tmp_path):
    table_1 = {
        "token_ids": list(range(9)),
        "mask": [0] + [1] * 8,
        "rollout_log_probs": [None, -0.279, -0.063, -0.314, -0.694, 0, -0.030, 0, 0],
        "trainer_log_probs": [None, -0.278, -0.063, -0.314, -0.827, 0, -0.038, 0, 0],
    }
    sure = table_1 | {"rollout_log_probs": [0] * 9, "trainer_log_probs": [-1e-4] * 9}
    assert tim("doctor", save(tmp_path / "capture", [table_1]))[0] == 0
    assert tim("doctor", save(tmp_path / "capture", [table_1, sure]))[0] == 0


@pytest.mark.parametrize("other_steps", [0, 1])
def test_a_step_that_is_all_filler_is_named_with_a_model_too(dense, other_steps):
    healthy = [record | {"step": 1} for record in run(dense)]
    zeros = [record | {"step": 2, "rollout_log_probs": [0] * len(record["mask"])} for record in healthy]
    diagnosis = examine(healthy * other_steps + zeros, dense)
    assert found(diagnosis) == [("filler_log_probs", "engine")]
    assert ("of step 1" if other_steps else "--model was not used") in diagnosis.notes[0]


def test_one_broken_row_in_a_large_capture_is_found(tim, tmp_path):
    records = noisy(2000)
    values = records[1234]["rollout_log_probs"]
    values[3:] = values[4:] + values[3:4]
    assert causes(tim("doctor", save(tmp_path / "capture", records))[1]) == ["token_shift"]


def test_models_that_cannot_be_used_are_refused(dense, moe, tim, tmp_path):
    dense.versions[0].save_pretrained(tmp_path / "dense")
    moe.versions[0].save_pretrained(tmp_path / "moe")
    capture, model = save(tmp_path / "capture", noisy(token_ids=[500] * 27)), ("--model", tmp_path / "dense")
    assert "--earlier needs --model" in tim("doctor", capture, "--earlier", tmp_path)[1]
    assert "cannot load" in tim("doctor", capture, "--model", tmp_path)[1]
    assert "another architecture" in tim("doctor", capture, *model, "--earlier", tmp_path / "moe")[1]
    assert "token_ids holds 500, but --model has 192 tokens" in tim("doctor", capture, *model)[1]


LOG_PROBS = st.sampled_from([0.0, 0.0, -0.5, -3.0, -9999.0, math.nan, math.inf, -math.inf]) | st.floats(-50, 0)
TOKENS = st.tuples(st.integers(0, 9), st.sampled_from([1, 1, 1, 0]), LOG_PROBS, LOG_PROBS, st.sampled_from([4, 4, 3]))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(max_examples=25)
@given(st.lists(st.lists(TOKENS, max_size=40), min_size=1, max_size=4), st.booleans(), st.sampled_from([0, 0.7]))
def test_any_valid_capture_gets_a_verdict_that_can_be_printed(dense, rows, with_model, temperature):
    keys = ("token_ids", "mask", "rollout_log_probs", "trainer_log_probs", "weight_versions")
    records = [
        dict(zip(keys, map(list, zip(*row, (1, 1, -1.0, -1.0, 4), strict=True)), strict=True))
        | {"step": step % 2, "trainer_version": 4, "temperature": temperature, "advantage": 1.0}
        for step, row in enumerate(rows)
    ]
    diagnosis = examine(records, Checkpoints("qwen3", dense.versions[-2:]) if with_model else None)
    assert json.loads(json.dumps(diagnosis.as_json(), allow_nan=False))["healthy"] == (not diagnosis.findings)
    assert diagnosis.verdict in terminal.summary(diagnosis) and diagnosis.verdict in page.render(diagnosis, "capture")


EXTREMES = {
    "temperature": [5e-324, 1e-60, 1e-38, 1e-5, 1 + 3e-16, 1e3],
    "top_p": [1e-9, 1 - 2e-16],
    "top_k": [1, 10**15],
    "step": [-1, 10**15],
    "trainer_version": [-1, 10**15],
    "max_lag": [-1, 10**15],
    "advantage": [5e-324, -9e29, 1e308, 10**400],
    "weight_versions": [[value] * 27 for value in (-1e15, 1e15, 0.5, None)],
    "rollout_log_probs": [[-value * (1 + i / 99) for i in range(27)] for value in (5e-324, 1e-160, 7e3, 1e308)],
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("key", EXTREMES)
def test_extreme_numbers_get_a_verdict_that_can_be_printed(dense, key):
    for value in EXTREMES[key]:
        records = noisy(2, noise=0.3, **{"step": 5, "weight_versions": [4] * 27, "top_p": 0.9, key: value})
        diagnosis = examine(records, Checkpoints("qwen3", dense.versions[-1:]))
        assert json.loads(json.dumps(diagnosis.as_json(), allow_nan=False))["healthy"] == (not diagnosis.findings)
        assert diagnosis.verdict in page.render(diagnosis, "capture")


def test_a_temperature_next_to_0_is_greedy(dense):
    greedy, nearly = (examine(noisy(2, temperature=value), dense).as_json() for value in (0, 1e-60))
    assert nearly == greedy


@pytest.mark.parametrize("version", [-math.inf, math.inf, -1e300])
def test_an_impossible_weight_version_is_refused(tim, tmp_path, version):
    code, error = tim("doctor", save(tmp_path / "capture", noisy(step=5, weight_versions=[version] * 27)))
    assert code == 2 and "line 1: weight_versions[0] is" in error
