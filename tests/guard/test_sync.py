"""The sync check on layouts that are written out here. tests/engines/test_families.py has the engines' own."""

import copy

import pytest
import torch

from tests.align.models import tiny
from tim_plugin import SyncCheck, fingerprint
from tim_plugin.hf.precision import quantize

SYNCS, BIAS = 5, "model.layers.0.mlp.gate.e_score_correction_bias"


def weights(version, layers=2, step=1e-3):
    shapes = {"model.embed_tokens": (100, 32), "model.norm": (32,), "lm_head": (100, 32)}
    inner = {
        **{"input_layernorm": (32,), "self_attn.q_proj": (32, 32), "self_attn.o_proj": (32, 32)},
        **{"self_attn.k_proj": (16, 32), "self_attn.v_proj": (16, 32)},
        **{"mlp.gate_proj": (64, 32), "mlp.up_proj": (64, 32), "mlp.down_proj": (32, 64)},
    }
    shapes |= {f"model.layers.{layer}.{name}": shape for layer in range(layers) for name, shape in inner.items()}
    torch.manual_seed(0)
    found = {
        f"{name}.weight": 0.02 * torch.randn(shape) + version * step * torch.randn(shape)
        for name, shape in shapes.items()
    }
    return found | {BIAS: 5 + 0.01 * torch.arange(8) + version * step}


def load(sent, rank=0, ranks=1, kv_heads=16):
    """As vLLM lays a model out: fused, sharded, in bfloat16 but for the router's bias, with a padded vocabulary."""
    held = {}
    for name, values in sent.items():
        if "embed" in name or "head" in name:
            values = torch.cat([values, values.new_zeros(28, 32)])
        if "k_proj" in name or "v_proj" in name:
            pieces = min(ranks, kv_heads)
            values = values.chunk(pieces)[rank * pieces // ranks]
        elif values.dim() == 2:
            values = values.chunk(ranks, int("o_proj" in name or "down_proj" in name))[rank]
        for fused, parts in (("qkv", "q k v"), ("gate_up", "gate up")):
            for part in parts.split():
                name = name.replace(f".{part}_proj", f".{fused}_proj")
        values = values.clone() if name == BIAS else values.bfloat16()
        held[name] = torch.cat([held[name], values]) if name in held else values
    return held


def follow(engine, ranks=2, trainer=weights, **options):
    """`engine(version, rank)` gives what a rank holds after each sync."""
    check = SyncCheck(**options)
    return [
        check(fingerprint(trainer(version)), [fingerprint(engine(version, rank).items()) for rank in range(ranks)])
        for version in range(SYNCS)
    ]


def healthy(version, rank):
    return load(weights(version), rank, 2)


def renamed(tensors, old, new):
    return {name.replace(old, new, 1): values for name, values in tensors.items()}


def evidence(result, cause):
    [finding] = result.findings
    assert finding.cause == cause and result.verified < 1
    return finding.evidence


@pytest.mark.parametrize(("ranks", "kv_heads"), [(1, 2), (2, 2), (4, 2), (4, 1), (8, 2), (8, 16)])
def test_a_healthy_sync_is_verified_in_full(ranks, kv_heads):
    for result in follow(lambda version, rank: load(weights(version), rank, ranks, kv_heads), ranks):
        assert (result.findings, result.verified, result.unchecked) == ([], 1, [])


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_text_half_of_a_model_is_found_under_either_prefix(is_frozen):
    first, *later = follow(
        lambda version, rank: renamed(healthy(0 if is_frozen else version, rank), "model.", "language_model.model."),
        trainer=lambda version: renamed(weights(version), "model.", "model.language_model."),
    )
    assert first.verified == 1
    for result in later:
        assert "still holds version 0" in evidence(result, "stale_weights") if is_frozen else result.verified == 1


def test_the_trainer_s_wrappers_are_seen_through():
    wrapped = renamed(weights(0), ".mlp.", "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp.")
    assert SyncCheck()(fingerprint(renamed(wrapped, "", "_orig_mod.")), fingerprint(load(weights(0)))).verified == 1


def test_names_that_match_nothing_are_said_to():
    for result in follow(lambda *at: {f"p{index}": each for index, each in enumerate(healthy(*at).values())}):
        assert result.verified < 0.01
        assert result.findings or sum(each.share for each in result.unchecked) > 0.99


def test_tensors_that_are_never_sent_are_named():
    def mlps(tensors, wanted):
        return {name: values for name, values in tensors.items() if ("mlp." in name) == wanted}

    for result in follow(
        lambda version, rank: healthy(version, rank) | mlps(healthy(0, rank), True),
        trainer=lambda version: mlps(weights(version), False),
    ):
        assert "was sent nothing for model.layers.0.mlp.gate_up_proj.weight on rank 0" in evidence(
            result, "stale_weights"
        )
        assert result.verified < 0.6


def test_a_sync_that_shrinks_to_one_norm_proves_no_more_than_that():
    norm = "model.norm.weight"
    results = follow(
        lambda version, rank: healthy(min(version, 2), rank) | {norm: healthy(version, rank)[norm]},
        trainer=lambda version: weights(version) if version < 3 else {norm: weights(version)[norm]},
    )
    assert [bool(result.findings) for result in results] == [False, False, False, True, True]
    assert results[3].verified < 0.01


@pytest.mark.parametrize(
    ("shard_of", "words"),
    [(lambda rank: 0, "rank 1 holds the shard of rank 0"), (lambda rank: 1 - rank, "wrong ranks")],
)
def test_shards_on_the_wrong_ranks_are_found(shard_of, words):
    for result in follow(lambda version, rank: healthy(version, shard_of(rank))):
        assert result.findings and result.verified < 0.01
    name = "model.layers.1.mlp.down_proj.weight"
    for result in follow(lambda version, rank: healthy(version, rank) | {name: healthy(version, shard_of(rank))[name]}):
        assert words in evidence(result, "wrong_weights")


def _swap_rows(held):
    return held[[1, 0, *range(2, len(held))]]


FAULTS = {
    "an unloaded copy": ("model.norm.weight", lambda held, _: torch.ones_like(held), "on rank 1."),
    "a copy left at zero": ("model.norm.weight", lambda held, _: held * 0, "on rank 1."),
    "a padded head": ("lm_head.weight", lambda _, rest: rest["model.embed_tokens.weight"], "lm_head.weight on rank"),
    "a rounded bias": (BIAS, lambda held, _: held.bfloat16().float(), "on rank 1."),
    "a sign": (
        "model.layers.1.self_attn.o_proj.weight",
        lambda held, _: torch.cat([-held[:1], held[1:]]),
        "on rank 1.",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_on_one_rank_is_named_at_every_sync(fault):
    name, spoil, words = FAULTS[fault]

    def engine(version, rank):
        held = healthy(version, rank)
        return held | {name: spoil(held[name], held)} if rank else held

    for result in follow(engine):
        [finding] = result.findings
        assert name in finding.evidence and words in finding.evidence and result.verified < 1


@pytest.mark.parametrize(
    ("name", "spoil", "words"),
    [
        (BIAS, lambda held: held[BIAS].bfloat16().float(), "has passed through bfloat16"),
        ("lm_head.weight", lambda held: held["model.embed_tokens.weight"], "sent for model.embed_tokens.weight"),
        ("model.norm.weight", lambda held: torch.zeros(32, dtype=torch.bfloat16), "is all zeros"),
    ],
)
def test_the_finding_says_what_is_there_instead(name, spoil, words):
    held = load(weights(0))
    result = SyncCheck()(fingerprint(weights(0)), [fingerprint(held | {name: spoil(held)})])
    assert words in evidence(result, "wrong_weights")


def test_rows_that_trade_places_are_never_proved_and_are_a_fault_once_the_layout_has_been():
    name = "model.layers.0.self_attn.qkv_proj.weight"

    def engine(version, rank):
        held = healthy(version, rank)
        return held if version == 1 else held | {name: _swap_rows(held[name])}

    first, second, third, *_ = follow(engine)
    assert not first.findings and first.verified < second.verified == 1
    assert [(each.name, each.share) for each in first.unchecked] == [(name, pytest.approx(1 - first.verified))]
    assert "the right values, but in a different order" in evidence(third, "wrong_weights")


@pytest.mark.parametrize("version", [0, 2])
def test_an_engine_that_misses_a_sync_or_reloads_the_checkpoint_is_matched_to_its_version(version):
    *before, last = follow(lambda now, rank: healthy(now if now < 4 else version, rank))
    assert not any(result.findings for result in before)
    assert f"still holds version {version} of" in evidence(last, "stale_weights")


def quantised(tensors, kind):
    def rounded(values):
        return (values / values.abs().max() * 448).to(torch.float8_e4m3fn) if kind == "fp8" else quantize(values, kind)

    return {name: rounded(values) if "_proj" in name else values for name, values in tensors.items()}


@pytest.mark.parametrize("kind", ["fp8", "int4"])
@pytest.mark.parametrize("frozen", [0, 1, 23])
def test_frozen_layers_of_a_quantised_engine_are_named(kind, frozen):
    states = [weights(version, 24) for version in range(SYNCS)]
    engines = [quantised(load(state), kind) for state in states]
    stuck = tuple(f"model.layers.{23 - layer}." for layer in range(frozen))

    def engine(version, _):
        return {
            name: engines[0 if name.startswith(stuck) and "_proj" in name else version][name] for name in engines[0]
        }

    first, *later = follow(engine, 1, states.__getitem__, quantized=kind == "int4")
    assert not first.findings and first.verified < 0.1
    assert {each.reason for each in first.unchecked} == {"quantised"}
    assert first.verified + sum(each.share for each in first.unchecked) == pytest.approx(1)
    for result in later:
        if frozen:
            assert f"copy of model.layers.{24 - frozen}." in evidence(result, "stale_weights")
            assert "since version 0" in evidence(result, "stale_weights")
        else:
            assert not result.findings


@pytest.mark.parametrize("step", [0, 1e-8, 1e-6, 1e-5, 1e-4])
@pytest.mark.parametrize("kind", ["fp8", "int4", None])
def test_updates_that_rounding_swallows_are_no_fault(step, kind):
    def engine(version, _):
        held = load(weights(version, step=step))
        return quantised(held, kind) if kind else held

    results = follow(engine, 1, lambda version: weights(version, step=step), quantized=kind == "int4")
    assert not any(result.findings for result in results)


def one_by_one(model):
    """As veRL sends experts."""
    for name, values in model.state_dict().items():
        prefix, _, kind = name.rpartition(".experts.")
        if not prefix:
            yield name, values
        for index, expert in enumerate(values if prefix else ()):
            parts = dict(zip(("gate", "up"), expert.chunk(2), strict=True)) if "up" in kind else {"down": expert}
            yield from ((f"{prefix}.experts.{index}.{part}_proj.weight", each) for part, each in parts.items())


def test_permuted_experts_are_found_though_every_norm_is_the_same():
    model, check = tiny(), SyncCheck()
    sent = fingerprint(one_by_one(model))
    assert check(sent, fingerprint(model.bfloat16())).verified == 1
    for weight in model.model.layers[1].mlp.experts.parameters():
        weight.data = weight.data.roll(1, 0)
    found = evidence(check(sent, fingerprint(model)), "wrong_weights")
    assert "layers.1.mlp.experts.0.gate_up_proj holds what was sent for expert 7" in found


def test_square_experts_that_both_sides_hold_as_inputs_by_outputs_are_verified():
    model = tiny("gpt_oss")
    assert SyncCheck()(fingerprint(model.state_dict()), fingerprint(model.bfloat16())).verified == 1


@pytest.mark.parametrize("order", [(0, 1), (0, 0), (1, 0)])
def test_experts_that_are_spread_over_ranks_have_to_be_on_the_right_ones(order):
    model = tiny()
    ranks = [
        {name: values.chunk(2)[half] if "experts" in name else values for name, values in model.state_dict().items()}
        for half in order
    ]
    result = SyncCheck()(fingerprint(one_by_one(model)), [fingerprint(rank) for rank in ranks])
    assert (result.verified == 1) == (not result.findings) == (order == (0, 1))


@pytest.mark.parametrize("name", ["model.layers.1.scale", "model.rotary_emb.inv_freq"])
def test_equal_parameters_and_one_differing_buffer_name_the_buffer(name):
    """The trainer sends the first, and not the second."""
    model, check = tiny(), SyncCheck()
    model.model.layers[1].register_buffer("scale", torch.ones(2))
    sent = fingerprint(model.state_dict())
    assert not check(sent, fingerprint(model)).findings
    model.get_buffer(name)[1] = 0
    [finding] = check(sent, fingerprint(model)).findings
    assert finding.cause == "wrong_weights" and f" {name} on rank 0" in finding.evidence


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic"},
        {
            "rope_type": "longrope",
            "short_factor": [1.0] * 8,
            "long_factor": [2.0] * 8,
            "original_max_position_embeddings": 64,
        },
    ],
)
def test_rotary_tables_that_follow_the_length_are_no_fault(rope):
    trainer, check = tiny("llama", rope_parameters={"rope_theta": 1e4, "factor": 2.0, **rope}), SyncCheck()
    engine = copy.deepcopy(trainer)
    for length in (8, 200):
        engine(torch.ones(1, length, dtype=torch.long))
        result = check(fingerprint(trainer), fingerprint(engine))
        assert (result.findings, result.verified) == ([], 1)
    assert not engine.model.rotary_emb.inv_freq.equal(trainer.model.rotary_emb.inv_freq)


@pytest.mark.parametrize("is_tied_in_trainer", [True, False])
def test_a_tied_head_counts_once_and_is_wrong_where_the_trainer_s_is_not_tied(is_tied_in_trainer):
    trainer = tiny("llama", tie_word_embeddings=is_tied_in_trainer)
    engine = copy.deepcopy(trainer)
    engine.lm_head.weight = engine.model.embed_tokens.weight
    result = SyncCheck()(fingerprint(trainer), fingerprint(engine))
    assert result.verified == 1 if is_tied_in_trainer else "lm_head.weight" in evidence(result, "wrong_weights")


def test_an_adapter_has_to_arrive_and_to_keep_up():
    torch.manual_seed(0)
    base = {"l.q_proj.weight": torch.randn(64, 64)}
    a, b = torch.randn(3, 8, 64), torch.rand(3, 64, 8) * torch.arange(3)[:, None, None]
    trainer = [{f"base_model.model.l.q_proj.lora_{k}.weight": x[v] for k, x in (("A", a), ("B", b))} for v in range(3)]
    trainer = [fingerprint(base | trainer[0]), *map(fingerprint, trainer[1:])]  # the base is sent once
    engine = [fingerprint(base | {"l.qkv_proj.lora_A.0": a[v], "l.qkv_proj.lora_B.0": 3 * b[v]}) for v in range(3)]
    check = SyncCheck()
    assert check(trainer[0], engine[0]).findings == []
    result = check(trainer[1], engine[1])
    assert (result.findings, [each.name for each in result.unchecked]) == ([], ["l.qkv_proj.lora_B.0"])  # it is scaled
    stale, frozen = check(trainer[2], engine[1]).findings
    assert "version 1 of l.qkv_proj.lora_A.0" in stale.evidence
    assert "copy of l.qkv_proj.lora_B.0 on rank 0 since version 1" in frozen.evidence
    assert "holds no LoRA adapter" in SyncCheck()(trainer[0], fingerprint(base)).findings[0].evidence


def test_each_numbered_part_of_a_fused_adapter_is_held_against_its_own_projection():
    parts = dict(zip("qkv", torch.randn(3, 8, 64), strict=True))
    sent = fingerprint({f"base_model.model.l.{name}_proj.lora_A.weight": each for name, each in parts.items()})

    def held(order):
        return fingerprint({f"l.qkv_proj.lora_A.{place}": parts[name] for place, name in enumerate(order)})

    check = SyncCheck()
    assert check(sent, held("qkv")).verified == 1
    assert "lora_A.1 holds what was sent for base_model.model.l.v_proj" in check(sent, held("qvk")).findings[0].evidence
