"""Faults in a side's inputs, weights, modules and bookkeeping, planted with code that the doctor does not share."""

import copy
import functools
import random

import numpy as np
import pytest
import torch

from tests.align.models import tiny
from tests.doctor.records import noisy, save
from tests.doctor.test_diagnosis import found
from tests.doctor.test_settings import YARN, as_saved, compare
from tests.fixtures.doctor.examine import examine
from tests.fixtures.doctor.models import Checkpoints
from tests.fixtures.doctor.system import Side, System
from tim_plugin.hf.quantization import built_in_scheme

COMMON = ord("a")  # the commonest id in the text


def sample(checkpoints, engine=(), trainer=(), **settings):
    sides = {"engine": Side(edits=list(engine)), "trainer": Side(edits=list(trainer))}
    return System(checkpoints, random.Random(0), rows=8, tokens=24, **sides | settings).run()


def latest(checkpoints):
    return Checkpoints(checkpoints.architecture, checkpoints.versions[-1:])


def answer(records, checkpoints):
    [finding] = examine(records, checkpoints).findings
    return finding.cause, finding.side, finding.setting


def masks(rule):
    """`rule` takes the ids and the queries' and keys' places, and says which pairs are blocked besides later keys."""

    def edit(model):
        def hook(_, args, kwargs):
            ids = kwargs["input_ids"]
            places = torch.arange(ids.shape[1])
            blocked = rule(ids, places[:, None], places[None]) | (places[None] > places[:, None])
            bias = torch.zeros(len(ids), 1, *blocked.shape[-2:], dtype=model.dtype)
            return args, kwargs | {"attention_mask": bias.masked_fill(blocked, torch.finfo(model.dtype).min)}

        model.register_forward_pre_hook(hook, with_kwargs=True)

    return edit


hides_an_id = masks(lambda ids, *_: (ids == COMMON)[:, None, None])


def in_layers(change):
    def edit(model):
        for layer in model.model.layers:
            change(layer)

    return edit


def swap_gate_and_up(layer):
    layer.mlp.gate_proj, layer.mlp.up_proj = layer.mlp.up_proj, layer.mlp.gate_proj


def interleave_gate_and_up(layer):
    gate, up = layer.mlp.gate_proj.weight, layer.mlp.up_proj.weight
    gate.data, up.data = torch.stack([gate, up], 1).flatten(0, 1).chunk(2)


def rotate_neighbours(layer):
    attention = layer.self_attn
    for weight in (attention.q_proj.weight, attention.k_proj.weight, attention.q_norm.weight, attention.k_norm.weight):
        heads = weight.data.unflatten(0, (-1, attention.head_dim))
        weight.data = torch.cat([heads[:, 0::2], heads[:, 1::2]], 1).flatten(0, 1)


def double_mlp(layer):
    layer.mlp.register_forward_hook(lambda _, __, output: 2 * output)


def unscaled_attention(layer):
    layer.self_attn.scaling = 1.0


def relu(layer):
    layer.mlp.act_fn = torch.nn.ReLU()


def no_last_norm(model):
    model.model.norm = torch.nn.Identity()


def window(model):
    model.config.sliding_window = 16
    model.config.layer_types = ["sliding_attention"] * len(model.model.layers)
    model.model.has_sliding_layers = True
    for layer in model.model.layers:
        layer.attention_type = "sliding_attention"
        layer.self_attn.sliding_window = 16


def int4_group(model):
    for name, weight in model.named_parameters():
        if "proj" in name:
            weight.copy_(built_in_scheme("int4_group", torch.bfloat16).round(weight))


@pytest.mark.parametrize(
    ("side", "edit", "cause", "setting"),
    [
        ("trainer", hides_an_id, "attention_mask", f"pad_token_id={COMMON}"),
        ("trainer", masks(lambda _, query, key: query // 16 != key // 16), "attention_mask", "attention_mask"),
        ("engine", window, "model_setting", "sliding_window"),
        ("engine", in_layers(unscaled_attention), "model_setting", "softmax_scale"),
        ("engine", in_layers(relu), "model_setting", "hidden_act"),
        ("engine", in_layers(swap_gate_and_up), "wrong_weights", "gate_proj"),
        ("engine", in_layers(interleave_gate_and_up), "wrong_weights", "gate_proj"),
        ("engine", in_layers(rotate_neighbours), "position_ids", "rope_interleave"),
        ("trainer", in_layers(double_mlp), "module_output", "each MLP"),
        ("engine", no_last_norm, "module_output", "model.norm"),
        ("engine", int4_group, "precision", "int4_group"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_side_the_cause_and_the_setting_are_named(dense, side, edit, cause, setting):
    assert answer(sample(dense, **{side: [edit]}), latest(dense)) == (cause, side, setting)


def test_a_nested_key_that_is_left_to_its_default():
    declared, used = (
        as_saved(tiny("llama", rope_parameters=YARN | extra)) for extra in ({"attention_factor": 1.6}, {})
    )
    [finding] = compare(used, declared, declared)
    assert (finding.cause, finding.side) == ("model_setting", "engine")
    assert finding.setting == "rope_parameters.attention_factor"


@pytest.mark.parametrize("stale", [("lm_head",), ("layers.1.",), ("mlp",)], ids=" ".join)
def test_a_sync_that_misses_some_weights(dense, stale):
    old = dense.versions[0].state_dict()

    def edit(model):
        model.load_state_dict({name: old[name] for name in old if any(part in name for part in stale)}, strict=False)

    checkpoints = Checkpoints(dense.architecture, [dense.versions[0], dense.versions[-1]])
    assert answer(sample(dense, [edit]), checkpoints) == ("stale_weights", "engine", "version 0")


def test_an_engine_that_ignores_use_rslora(dense, tim, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    dense.versions[-1].save_pretrained(tmp_path / "base")
    versions = []
    for use_rslora in (False, True):
        torch.manual_seed(0)
        config = LoraConfig(
            r=8, lora_alpha=1, target_modules=["v_proj"], init_lora_weights=False, use_rslora=use_rslora
        )
        adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), config)
        adapted.save_pretrained(tmp_path / "adapter")
        versions.append(adapted.merge_and_unload())
    system = System(
        Checkpoints("qwen3", versions), random.Random(0), 8, 24, engine=Side(version=0), trainer=Side(version=1)
    )
    [finding] = tim("doctor", save(tmp_path / "capture", system.run()), "--model", tmp_path / "adapter")[1]["findings"]
    assert (finding["cause"], finding["side"], finding["setting"]) == ("adapter_setting", "engine", "use_rslora")


@pytest.mark.parametrize("has_model", [True, False])
def test_a_token_that_is_forced_at_one_place(dense, has_model):
    def force(logits, ids, start):
        return (
            logits.masked_fill(torch.arange(logits.shape[1]) != ord("q"), -torch.inf)
            if ids.shape[1] - start == 9
            else logits
        )

    system = System(dense, random.Random(0), 8, 24, engine=Side(processors=[force]))
    assert answer(system.run(), latest(dense) if has_model else None) == ("forced_token", "engine", f"token={ord('q')}")


@pytest.mark.parametrize("bias", [-torch.inf, 2.0])
def test_a_token_that_is_banned_or_favoured(dense, bias):
    def shift(logits, *_):
        return logits + torch.where(torch.arange(logits.shape[1]) == COMMON, bias, 0)

    records = System(dense, random.Random(0), 8, 24, engine=Side(processors=[shift])).run()
    assert answer(records, latest(dense)) == ("logits_processor", "engine", "logit_bias")


@torch.no_grad()
def logits_of(model, ids):
    return copy.deepcopy(model).bfloat16()(torch.tensor([ids])).logits[0, :-1].float()


def rescored(dense, score):
    """The trainer's log-probs come from `score`, which takes a function from ids to logits, and a row's ids."""
    records = sample(dense)
    for record in records:
        values = score(functools.partial(logits_of, dense.versions[-1]), record["token_ids"], record["mask"].index(1))
        record["trainer_log_probs"] = [None] * (len(record["mask"]) - len(values)) + values.tolist()
    return records


def plain(logits, ids):
    return logits(ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]]


def zigzag(logits, ids, _):
    """Context parallelism gives two ranks the quarters 0 and 3, and 1 and 2. They are joined as they come."""
    quarters = plain(logits, ids).tensor_split(4)
    return torch.cat([quarters[number] for number in (0, 3, 1, 2)])


def own_shard(logits, ids, _):
    values = logits(ids)
    is_other = (torch.arange(192) // 96)[None] != torch.tensor(ids[1:])[:, None] // 96
    return values.masked_fill(is_other, -torch.inf).log_softmax(-1)[range(len(ids) - 1), ids[1:]]


@pytest.mark.parametrize(
    ("score", "cause"),
    [
        (zigzag, "misplaced_log_probs"),
        (lambda logits, ids, prompt: plain(logits, ids[prompt - 4 :]), "truncated_prompt"),
        (lambda logits, ids, _: logits(ids).log_softmax(-1).amax(-1), "wrong_log_probs"),
        (own_shard, "vocabulary"),
        (lambda logits, ids, _: plain(lambda ids: logits(ids).repeat(1, 2), ids), "vocabulary"),
    ],
    ids=["context parallel", "prompt", "likeliest", "shard", "counted twice"],
)
def test_a_trainer_that_reads_other_numbers(dense, score, cause):
    assert found(examine(rescored(dense, score), latest(dense))) == [(cause, "trainer")]


def test_a_gap_beyond_the_clamp_on_d_is_reproduced_too(dense):
    """GPT-2's logits lie near -100, so entries that pad its head take all the probability."""
    model = copy.deepcopy(dense.versions[-1])
    model.lm_head.bias = torch.nn.Parameter(torch.full((192,), -60.0), requires_grad=False)
    checkpoints = Checkpoints(dense.architecture, [model] * len(dense.versions))
    padded = Side(torch.float32, processors=[lambda logits, *_: torch.nn.functional.pad(logits, (0, 64))])
    records = System(checkpoints, random.Random(0), 8, 24, engine=Side(torch.float32), trainer=padded).run()
    assert found(examine(records, latest(checkpoints))) == [("vocabulary", "trainer")]


def test_a_prefill_that_ignores_the_cached_blocks(dense):
    def tail_alone(_, query, key):
        return (query >= 16) & (query < 21) & (key < 16)

    records = sample(dense, trainer=[masks(tail_alone)], prompt_lengths=(20, 20))
    for record in records:  # the trainer's pass stands in for an engine's prefill
        record["rollout_log_probs"], record["trainer_log_probs"] = (
            record["trainer_log_probs"],
            record["rollout_log_probs"],
        )
    assert answer(records, latest(dense)) == ("ignored_prefix_cache", "engine", "block_size=16")


def test_a_mask_on_the_ids_of_a_few_rows():
    records = noisy(48, 48, noise=0.002)
    for record in records[:3]:
        for place in range(3, 9):
            record["token_ids"][place] = 7
            record["trainer_log_probs"][place] -= 6
    assert found(examine(records, None)) == [("constrained_decoding", "engine")]


def test_rows_that_have_traded_their_log_probs(dense):
    records = sample(dense)
    answers = [record["rollout_log_probs"][-24:] for record in records]
    for record, other in zip(records, answers[1:] + answers[:1], strict=True):
        record["rollout_log_probs"][-24:] = other
    assert found(examine(records, None)) == [("misplaced_log_probs", "unknown")]
    assert found(examine(records, latest(dense))) == [("misplaced_log_probs", "engine")]


def drop_after_mlp(layer):
    layer.mlp.register_forward_hook(lambda _, __, output: torch.dropout(output, 0.1, True))


@pytest.mark.parametrize(("version", "cause"), [(0, "dropout"), (4, "unknown")])
def test_dropout_that_no_config_has_is_in_the_trainer(dense, version, cause):
    records = sample(dense, trainer=[in_layers(drop_after_mlp)])
    records = [record | {"trainer_version": version, "weight_versions": None} for record in records]
    assert found(examine(records, latest(dense))) == [(cause, "trainer")]


@pytest.mark.parametrize("strength", [0.3, 30])
def test_weights_that_nothing_reproduces_are_unknown_with_the_side_and_what_was_tried(dense, strength):
    def corrupt(layer):
        layer.mlp.down_proj.weight += strength * layer.mlp.down_proj.weight.std() * torch.randn(64, 128)

    [finding] = examine(sample(dense, [in_layers(corrupt)]), dense).findings
    assert (finding.cause, finding.side, finding.basis) == ("unknown", "engine", "rescoring")
    assert {"stale_weights", "wrong_weights", "model_setting", "precision"} <= {*finding.ruled_out, *finding.suspects}


def test_a_flat_policy_is_not_taken_for_a_high_temperature(dense):
    def lose_head(model):
        model.lm_head.weight = torch.nn.Parameter(0.02 * torch.randn(model.lm_head.weight.shape))

    assert found(examine(sample(dense, [lose_head]), latest(dense))) == [("unknown", "engine")]


def test_matched_quantisation_is_rescored_as_it_ran_and_excuses_nothing(dense):
    facts = {"quantization": "int4_group", "matched_quantization": "int4_group"}

    def verdict(**settings):
        records = sample(dense, [int4_group], [int4_group], **settings)
        return examine([record | facts for record in records], latest(dense))

    healthy = verdict()
    assert healthy.healthy
    assert not any("Neither side" in note for note in healthy.notes)
    hotter = Side(edits=[int4_group], temperature=1.5)
    records = System(dense, random.Random(0), 8, 24, engine=hotter, trainer=Side(edits=[int4_group])).run()
    assert found(examine([record | facts for record in records], latest(dense))) == [("temperature", "engine")]


def test_the_recorded_sets_are_replayed(dense):
    def verdict(replays_sets):
        cut = {"top_k": 3}
        records = sample(dense, configured={"temperature": 1.0, **cut}, truncation=cut, replays_sets=replays_sets)
        sized = [record | {"kept_sizes": (3 * np.array(record["mask"])).tolist()} for record in records]
        return [(finding.cause, finding.side, finding.setting) for finding in examine(sized, latest(dense)).findings]

    assert verdict(True) == []
    assert verdict(False) == [("truncated_sampling", "trainer", "sampling_replay")]


@pytest.mark.parametrize("blind", ["trainer", "engine", None])
@torch.no_grad()
def test_the_side_that_scores_without_the_image(tim, tmp_path, blind):
    from transformers import CLIPVisionConfig, LlamaConfig, LlavaConfig, LlavaForConditionalGeneration

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = LlamaConfig(vocab_size=64, initializer_range=0.2, **sizes)
    vision = CLIPVisionConfig(image_size=8, patch_size=4, **sizes)
    torch.manual_seed(0)
    model = LlavaForConditionalGeneration(
        LlavaConfig(vision_config=vision, text_config=text, image_token_index=63)
    ).eval()
    model.save_pretrained(tmp_path / "model")
    ids = torch.cat([torch.full((8, 4), 63), torch.randint(3, 60, (8, 24))], 1)
    pixels = torch.randn(8, 3, 8, 8)
    columns = {}
    for side, key in (("engine", "rollout_log_probs"), ("trainer", "trainer_log_probs")):
        logits = model(input_ids=ids, pixel_values=None if side == blind else pixels).logits[:, :-1]
        values = logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
        columns[key] = [[None, *row] for row in values.tolist()]
    records = [
        {"token_ids": row, "mask": [0] * 8 + [1] * 20} | {key: values[index] for key, values in columns.items()}
        for index, row in enumerate(ids.tolist())
    ]
    result = tim("doctor", save(tmp_path / "capture", records), "--model", tmp_path / "model")[1]
    answers = [(finding["cause"], finding["side"]) for finding in result["findings"]]
    assert answers == ([("missing_image", blind)] if blind else [])
