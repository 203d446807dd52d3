"""The served model gives the trainer's bits on any number of ranks, and each rank holds only its share."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file

from tests.exact.models import VOCABULARY, model_of
from tests.serve.ranks import OneSequence, on_ranks, serve
from tim_plugin import SyncCheck, TimError, fingerprint, make_exact, use_fp32_lm_head
from tim_plugin.guard.weights.fingerprints import of_engine
from tim_plugin.serve import witness
from tim_plugin.serve.traces import tracing

IDS = torch.randint(VOCABULARY, (40,), generator=torch.Generator().manual_seed(0))
CHUNKS = [23, 1, 15, 1]
SIZES = {"hidden_size": 96, "intermediate_size": 72, "num_attention_heads": 8, "num_hidden_layers": 2}
SETTINGS = {
    "llama": SIZES | {"tie_word_embeddings": True},
    "qwen2": SIZES,
    "qwen3_moe": SIZES | {"moe_intermediate_size": 40},
    "mixtral": SIZES,
    "granitemoe": SIZES,
    "gemma2": SIZES,
    "gpt_oss": SIZES,
    "olmoe": SIZES | {"vocab_size": VOCABULARY, "head_dim": 12},
    "gpt2": {"n_head": 4},
    "qwen3_5_text": SIZES | {"num_hidden_layers": 3},
    "qwen3_next": SIZES | {"num_hidden_layers": 3},
}


def saved(folder, family, **settings):
    model = model_of(family, torch.bfloat16, exact=False, **SETTINGS[family] | settings)
    model.save_pretrained(folder)
    return model


def logits_of(models, groups):
    return on_ranks(lambda _, model: OneSequence(model).logits(IDS, CHUNKS), groups, models)


@torch.no_grad()
def trainer_logits(model):
    make_exact(model)
    return model(IDS[None]).logits[0]


def one_by_one(weights):
    """As veRL sends packed experts."""
    sent = {}
    for name, values in weights.items():
        prefix, _, kind = name.rpartition(".")
        for index, expert in enumerate(values if kind in ("gate_up_proj", "down_proj") else ()):
            parts = zip(("gate", "up"), expert.chunk(2), strict=True) if kind == "gate_up_proj" else [("down", expert)]
            sent |= {f"{prefix}.{index}.{part}_proj.weight": matrix for part, matrix in parts}
        if kind not in ("gate_up_proj", "down_proj"):
            sent[name] = values
    return sent


MOE = ("qwen3_moe", "granitemoe", "gpt_oss")
CASES = [(family, 2, False) for family in SETTINGS] + [(family, 4, True) for family in MOE]


@pytest.mark.parametrize(("family", "size", "expert_parallel"), [*CASES, ("llama", 1, False), ("qwen2", 4, False)])
def test_each_rank_gives_the_trainer_s_logits_from_its_share(tmp_path, family, size, expert_parallel):
    trainer = saved(tmp_path, family)
    weights = trainer.state_dict() if family == "gpt_oss" else one_by_one(trainer.state_dict())
    models, groups = serve(tmp_path, size, weights, expert_parallel=expert_parallel)
    expected = trainer_logits(trainer)
    for logits in logits_of(models, groups):
        assert torch.equal(logits, expected)
    held = sum(parameter.numel() for parameter in models[0].parameters())
    assert family == "gpt2" or held < 1.15 * trainer.num_parameters() / size
    assert {shape.heads for shape in models[0].cache_shapes.values()} == {trainer.config.num_attention_heads // size}

    result = SyncCheck()(fingerprint(weights.items()), [of_engine(model) for model in models])
    assert result.faults == []
    assert result.verified == 1, result.unchecked


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_square_experts_are_verified_and_swapped_shares_are_not(tmp_path, family, size):
    weights = saved(tmp_path, family, intermediate_size=SIZES["hidden_size"]).state_dict()
    models, _ = serve(tmp_path, size, weights)

    def check():
        return SyncCheck()(fingerprint(weights.items()), [of_engine(model) for model in models])

    assert check().verified == 1
    first, second = (model.model.layers[1].mlp.experts for model in models[:2])
    first.down_proj, second.down_proj = second.down_proj, first.down_proj
    assert [fault.name for fault in check().faults] == ["model.layers.1.mlp.experts.down_proj"]


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt2"])
def test_a_checkpoint_loads_whatever_its_names(tmp_path, family):
    trainer = saved(tmp_path, family)
    models, groups = serve(tmp_path, 2, load_file(tmp_path / "model.safetensors"), reads_checkpoint=True)
    assert torch.equal(logits_of(models, groups)[1], trainer_logits(trainer))


def test_overrides_the_float32_head_and_a_folded_temperature_apply(tmp_path):
    weights = saved(tmp_path, "granitemoe").state_dict()
    trainer = model_of("granitemoe", torch.bfloat16, exact=False, **SIZES, logits_scaling=5.0)
    trainer.load_state_dict(weights)
    use_fp32_lm_head(trainer)
    models, groups = serve(tmp_path, 2, weights, overrides={"logits_scaling": 5.0}, fp32_lm_head=True, temperature=0.7)
    assert torch.equal(logits_of(models, groups)[0], trainer_logits(trainer) / torch.tensor([0.7]))


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "o_proj", "lm_head"]])
def test_an_adapter_comes_as_weights_and_stays_unmerged(tmp_path, targets):
    base = saved(tmp_path, "qwen2")
    weights = base.state_dict()
    adapter = {"r": 4, "lora_alpha": 6, "target_modules": targets}
    models, groups = serve(tmp_path, 2, weights, adapter=adapter)
    before = logits_of(models, groups)[0]
    trainer = get_peft_model(base, LoraConfig(**adapter, init_lora_weights=False), autocast_adapter_dtype=False)
    for model in models:
        model.load_weights(get_peft_model_state_dict(trainer, save_embedding_layers=False).items())
    after = logits_of(models, groups)[0]
    assert torch.equal(after, trainer_logits(trainer.eval()))
    assert not torch.equal(after, before)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"num_attention_heads": 6, "num_key_value_heads": 3}, {}, "3 attention heads cannot be split over 2 ranks"),
        ({}, {"adapter": {"use_dora": True, "target_modules": ["q_proj"]}}, "LoRA adapter with use_dora"),
        ({}, {"adapter": {"target_modules": ["embed_tokens"]}}, "model.embed_tokens is a Embedding"),
    ],
)
def test_what_cannot_be_served_is_refused(tmp_path, settings, options, message):
    saved(tmp_path, "llama", **settings)
    with pytest.raises(TimError, match=message):
        serve(tmp_path, 2, {}, **options)


def test_recurrent_heads_that_do_not_divide_are_refused(tmp_path):
    saved(tmp_path, "qwen3_next", linear_num_key_heads=3)
    with pytest.raises(TimError, match="3 recurrent key heads cannot be split over 2 ranks"):
        serve(tmp_path, 2, {})


def test_a_tensor_that_does_not_fit_is_an_error(tmp_path):
    saved(tmp_path, "llama")
    with pytest.raises(TimError, match=r"model.extra.weight, which the engine's model does not have"):
        serve(tmp_path, 2, {"model.extra.weight": torch.ones(3)})
    with pytest.raises(TimError, match=r"shaped \[8, 96\]; expected \[36, 96\] as one of 2 shares"):
        serve(tmp_path, 2, {"model.layers.0.mlp.up_proj.weight": torch.ones(8, 96)})


def test_the_witness_names_the_first_module_that_differs_on_any_rank(tmp_path):
    trainer = saved(tmp_path, "llama")
    models, groups = serve(tmp_path, 2, trainer.state_dict())
    trainer.model.rotary_emb.to(torch.bfloat16)  # as veRL rounds it
    with tracing(trainer) as expected:
        trainer_logits(trainer)

    def trace():
        for model in models:
            witness.answer(model, witness.begin_request(dict(trainer.named_buffers())), lambda _: None)
        logits_of(models, groups)
        on_ranks(lambda _, model: OneSequence(model).logits(IDS.flip(0), CHUNKS), groups, models)  # someone else's
        ranks = [json.loads(witness.answer(model, witness.END, lambda _: None))["result"] for model in models]
        return witness.trace_of(ranks, [IDS.tolist()])

    healthy = trace()
    healthy.require_within(expected, "the two")
    assert len(healthy.rows["lm_head"]) == len(IDS)
    models[1].model.layers[1].mlp.down_proj.weight[0] += 0.5
    with pytest.raises(TimError, match=r"model.layers.1.mlp.down_proj \(Linear\) is the first module"):
        trace().require_within(expected, "the two")
    assert not any(module._forward_hooks for module in models[0].model.layers)
