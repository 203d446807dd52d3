"""Settings that one side applies and the other does not, found from a capture."""

import copy
import random
import re

import pytest
import torch

from tests.align.models import VOCABULARY, tiny
from tim_plugin import Trajectory, generate, score
from tim_plugin.data.capture import capture_record
from tim_plugin.doctor.diagnosis import RunOutput, diagnose
from tim_plugin.doctor.evidence.captures import CaptureStats
from tim_plugin.doctor.rescore.scorer import Reference
from tim_plugin.doctor.rows import parse_row
from tim_plugin.hf.settings import Variants, omissions, read_settings


def prompts(groups=8, size=1):
    rng = random.Random(0)
    return [prompt for _ in range(groups) for prompt in [rng.choices(range(1, VOCABULARY), k=10)] * size]


def half(model):
    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    return model


def as_saved(model):
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    return model.eval()


def examine(trajectories, scores, model, step=5):
    pairs = zip(trajectories, scores, strict=True)
    records = [capture_record(one, values.tolist(), step=step, temperature=1.0) for one, values in pairs]
    rows = [parse_row(record, f"row {index}", {}) for index, record in enumerate(records)]
    return diagnose(RunOutput(CaptureStats.of(rows)), model and Reference(model)).findings


@torch.no_grad()
def compare(engine, trainer, model, asked=None):
    trajectories = generate(half(engine), asked or prompts(), 24)
    return examine(trajectories, score(half(trainer), trajectories), model)


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
CASES = [
    ("gemma2", "final_logit_softcapping", 2.0, None, "soft_cap", "soft cap.*left out"),
    ("gemma2", "final_logit_softcapping", 2.0, 4.0, "soft_cap", r"is (4|3\.9\d|4\.0\d) instead"),
    ("granite", "logits_scaling", 8.0, 1.0, "logit_scale", r"logit scale \(logits_scaling=8\) is left out"),
    ("granite", "logits_scaling", 2.0, 4.0, "logit_scale", "applied twice"),
    ("granite", "residual_multiplier", 0.5, 1.0, "model_setting", "residual_multiplier is 1, not 0.5"),
    ("mistral", "sliding_window", 8, None, "model_setting", "sliding_window=8 is left out"),
    ("qwen3_moe", "norm_topk_prob", True, False, "model_setting", "norm_topk_prob is False"),
    ("llama", "rope_parameters", YARN, {"rope_type": "default", "rope_theta": 1e4}, "model_setting", "not yarn"),
]


@pytest.mark.parametrize("side", ["engine", "trainer"])
@pytest.mark.parametrize(("family", "key", "declared", "used", "cause", "words"), CASES)
def test_the_side_and_the_setting_are_named(family, key, declared, used, cause, words, side):
    model, other = (as_saved(tiny(family, **{key: value})) for value in (declared, used))
    findings = compare(*((other, model) if side == "engine" else (model, other)), model)
    assert [(each.cause, each.side) for each in findings] == [(cause, side)]
    assert re.search(words, findings[0].evidence) and key in findings[0].fix


@pytest.mark.parametrize("side", ["engine", "trainer"])
def test_a_router_bias_in_bfloat16(side):
    model = as_saved(tiny("deepseek_v3", initializer_range=0.1))
    for name, bias in model.named_buffers():
        if "correction_bias" in name:
            bias.copy_(40 + 0.1 * torch.randn(bias.shape))
    other = copy.deepcopy(model)
    for name, bias in other.named_buffers():
        if "correction_bias" in name:
            bias.copy_(bias.bfloat16())
    findings = compare(*((other, model) if side == "engine" else (model, other)), model)
    assert [(each.cause, each.side) for each in findings] == [("router_bias", side)]


@torch.no_grad()
def in_training_mode(model, trajectories):
    torch.manual_seed(1)
    ids = torch.tensor([each.token_ids for each in trajectories])
    log_probs = half(model).train()(ids).logits[:, :-1].float().log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
    return torch.nn.functional.pad(log_probs, (1, 0))


@pytest.mark.parametrize("is_declared", [True, False])
def test_dropout_in_the_trainer(is_declared):
    trainer = as_saved(tiny("llama", attention_dropout=0.1))
    model = trainer if is_declared else as_saved(tiny("llama"))
    trajectories = generate(half(model), prompts(), 24)
    [finding] = examine(trajectories, in_training_mode(trainer, trajectories), model, 5 if is_declared else 1)
    assert (finding.cause, finding.side) == ("dropout", "trainer") and "attention_dropout=0.0" in finding.fix


def test_dropout_is_a_suspect_without_a_model_where_rows_share_a_prompt():
    model = as_saved(tiny("llama", attention_dropout=0.1, initializer_range=0.4))
    trajectories = generate(half(model), prompts(4, 8), 24)
    [finding] = examine(trajectories, in_training_mode(model, trajectories), None)
    assert (finding.cause, finding.suspects[0]) == ("unknown", "dropout")


@pytest.mark.parametrize("step", [0.008, 0.016, 0.03])
@pytest.mark.parametrize(("rate", "group"), [(0.0, 1), (0.1, 16)])
def test_a_trainer_that_has_moved_on_is_not_taken_for_one_with_dropout(step, rate, group):
    model = as_saved(tiny("llama", attention_dropout=rate, initializer_range=0.4))
    moved = copy.deepcopy(model)
    for weight in moved.parameters():
        weight.data += step * torch.randn(weight.shape)
    [finding] = compare(model, moved, model, prompts(4, group))
    assert (finding.cause, finding.side) == ("unknown", "trainer")
    assert "stale_weights" in finding.suspects


@pytest.mark.parametrize("with_model", [True, False])
@pytest.mark.parametrize("digits", [range(10, 20), range(VOCABULARY)])
@torch.no_grad()
def test_a_grammar(digits, with_model):
    model, trajectories = as_saved(tiny("llama")), []
    grammar = [[3], [4], [5], [4], [6], *[list(digits)] * 12, [7], [8]]
    for ids in prompts():
        log_probs = [0.0] * len(ids)
        for allowed in grammar:
            kept = model(torch.tensor([ids])).logits[0, -1, allowed].log_softmax(-1)
            choice = int(kept.exp().multinomial(1))
            ids, log_probs = [*ids, allowed[choice]], [*log_probs, kept[choice].item()]
        trajectories.append(Trajectory(ids, [0] * 10 + [1] * len(grammar), log_probs))
    findings = examine(trajectories, score(half(model), trajectories), model if with_model else None)
    assert [(each.cause, each.side) for each in findings] == [("constrained_decoding", "engine")]
    assert "tokens 10, 11, 12, 13, 14" in findings[0].evidence


@pytest.mark.parametrize("family", ["gemma2", "granite", "deepseek_v3", "gpt_oss"])
@torch.no_grad()
def test_a_variant_is_the_model_built_with_that_setting_and_leaves_no_trace(family):
    model, ids = tiny(family).eval(), torch.tensor(prompts())
    variants, before, changed = Variants(model), model(ids).logits, 0
    for key, value in omissions(read_settings(model.config)):
        if "." in key or isinstance(value, bool):
            continue
        with variants.applied({key: value}):
            logits = model(ids, use_cache=False).logits
        torch.testing.assert_close(logits, tiny(family, **{key: value}).eval()(ids, use_cache=False).logits)
        changed += not logits.equal(before)
    assert changed and model(ids).logits.equal(before) and not variants.departures()


def test_a_float_that_is_saved_as_a_whole_number_is_tried_at_its_default():
    settings = read_settings(tiny("llama", rope_parameters={"rope_type": "default", "rope_theta": 100000}).config)
    assert ("rope_parameters.rope_theta", 10000.0) in omissions(settings)
    assert "hidden_size" not in dict(omissions(settings))
