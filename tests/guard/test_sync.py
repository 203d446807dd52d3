import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.align.models import tiny
from tim_plugin.guard.checksums import Collector, checksum, join_ranks, of_model
from tim_plugin.guard.sync import EngineRecord
from tim_plugin.hf.precision import quantize


def collect(tensors):
    collector = Collector("bfloat16")
    for name, values in tensors.items():
        collector.add(name, values)
    return collector.read()


def sent(model):
    """As veRL sends it: in float32, one expert and one projection at a time."""
    tensors = {}
    for name, values in model.state_dict().items():
        prefix, _, kind = name.rpartition(".experts.")
        if not prefix:
            tensors[name] = values
        for index, expert in enumerate(values if prefix else ()):
            parts = dict(zip(("gate", "up"), expert.chunk(2), strict=True)) if "up" in kind else {"down": expert}
            tensors |= {f"{prefix}.experts.{index}.{part}_proj.weight": each for part, each in parts.items()}
    return collect(tensors)


def held(model):
    engine = copy.deepcopy(model)
    for weight in engine.parameters():
        weight.data = weight.data.bfloat16()
    return of_model(engine, "bfloat16")


@pytest.fixture(scope="module")
def versions():
    models = [tiny()]
    models[0].model.layers[1].register_buffer("scale", torch.ones(2))
    for _ in range(3):
        models.append(copy.deepcopy(models[-1]))
        for weight in models[-1].parameters():
            weight.data += 1e-3 * torch.randn_like(weight)
    return models


def follow(versions, engines, **options):
    record = EngineRecord("engine 0", **options)
    pairs = enumerate(zip(versions, engines, strict=False))
    return record, [record.check(sent(trainer), held(engine), version) for version, (trainer, engine) in pairs]


@given(st.integers(0, 2**32), st.integers(1, 300), st.sampled_from([torch.bfloat16, torch.float16, torch.float32]))
def test_a_checksum_is_the_sum_of_squared_bit_patterns(seed, size, dtype):
    values = torch.randn(size, 2, generator=torch.Generator().manual_seed(seed))
    patterns = values.to(dtype).view(torch.int16).flatten().tolist()
    assert int(checksum(values.T, dtype)) % 2**32 == sum(bits * bits for bits in patterns) % 2**32


def test_syncs_that_land_are_verified_in_full(versions):
    record, findings = follow(versions, versions)
    assert (findings, record.verified) == ([[]] * 4, 1)


@pytest.mark.parametrize("version", [0, 2])
def test_an_engine_that_misses_a_sync_or_reloads_the_checkpoint_is_matched_to_its_version(versions, version):
    _, [*before, [finding]] = follow(versions, [*versions[:3], versions[version]])
    assert not any(before)
    assert finding.cause == "stale_weights" and f"still holds version {version} of" in finding.evidence


def test_one_element_that_is_one_step_off_is_named(versions):
    engine = copy.deepcopy(versions[0]).bfloat16()
    engine.model.layers[2].self_attn.k_proj.weight.data.view(torch.int16)[3, 4] += 1
    _, [[finding]] = follow(versions, [engine])
    assert finding.cause == "wrong_weights" and "sent in model.layers.2.self_attn.k_proj.weight." in finding.evidence


def test_permuted_experts_are_found_though_every_norm_is_the_same(versions):
    engine = copy.deepcopy(versions[0])
    for weight in engine.model.layers[1].mlp.experts.parameters():
        weight.data = weight.data.roll(1, 0)
    _, [[finding]] = follow(versions, [engine])
    assert finding.cause == "wrong_weights"
    assert "layers.1.mlp.experts.0 holds what was sent for model.layers.1.mlp.experts.7" in finding.evidence


@pytest.mark.parametrize("name", ["model.layers.1.scale", "model.rotary_emb.inv_freq"])
def test_equal_parameters_and_one_differing_buffer_name_the_buffer(versions, name):
    """The trainer sends the first, and not the second."""
    engine = copy.deepcopy(versions[1])
    engine.get_buffer(name)[1] = 0
    _, [first, [finding]] = follow(versions, [versions[0], engine])
    assert first == [] and finding.cause == "wrong_weights" and f" {name}." in finding.evidence


def test_a_quantised_engine_is_quiet_until_it_falls_behind(versions):
    engines = copy.deepcopy(versions)
    for name, weight in (each for engine in engines for each in engine.named_parameters()):
        if weight.dim() > 1 and "layers" in name:
            weight.data = quantize(weight.data, "int4")
    record, findings = follow(versions, [*engines[:3], engines[2]], is_quantized=True)
    assert [[each.cause for each in step] for step in findings] == [[], [], [], ["stale_weights"]]
    assert record.verified < 0.5


def test_fused_sharded_padded_and_replicated_tensors_add_up():
    q, k, norm, embedding = torch.randn(4, 4), torch.randn(2, 4), torch.randn(4), torch.randn(5, 4)
    trainer = collect({"l.attn.q.weight": q, "l.attn.k.weight": k, "l.norm.weight": norm, "embed.weight": embedding})
    parts = zip(q.chunk(2), k.chunk(2), torch.cat([embedding, torch.zeros(3, 4)]).chunk(2), strict=True)
    ranks = [
        collect({"l.attn.qk.weight": torch.cat([a, b]).T, "l.norm.weight": norm, "embed.weight": c})
        for a, b, c in parts
    ]
    record = EngineRecord("engine 0")
    assert (record.check(trainer, join_ranks(ranks), 0), record.verified) == ([], 1)
    [finding] = record.check(trainer, join_ranks([ranks[0], ranks[1] | collect({"l.norm.weight": norm * 2})]), 1)
    assert "l.norm.weight" in finding.evidence


def test_a_tied_head_counts_once_and_a_tensor_that_the_engine_lacks_is_not_verified():
    tied, record = torch.randn(4, 4), EngineRecord("engine 0")
    record.check(collect({"embed": tied, "head": tied, "extra": -tied}), collect({"embed": tied}), 0)
    assert record.verified == 0.5


def test_an_adapter_has_to_arrive_and_to_keep_up():
    base = {"l.q.weight": torch.randn(4, 4)}
    a, b = torch.randn(3, 2, 4), torch.rand(3, 4, 2) * torch.arange(3)[:, None, None]
    trainer = [
        collect(base | {"base_model.model.l.q.lora_A.weight": a[v], "base_model.model.l.q.lora_B.weight": b[v]})
        for v in range(3)
    ]
    engine = [collect(base | {"l.qkv.lora_A.0": a[v], "l.qkv.lora_B.0": 3 * b[v]}) for v in range(3)]  # B is scaled
    record = EngineRecord("engine 0")
    assert record.check(trainer[0], engine[0], 0) == record.check(trainer[1], engine[1], 1) == []
    assert "still holds version 1 of adapter.A.l, adapter.B.l" in record.check(trainer[2], engine[1], 2)[0].evidence
    assert "holds no LoRA adapter" in EngineRecord("engine 0").check(trainer[0], collect(base), 0)[0].evidence
