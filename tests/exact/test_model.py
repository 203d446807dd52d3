import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from transformers import AutoModelForCausalLM

from tests.align.models import assert_identical, step, tiny, token_ids
from tests.exact.models import FAMILIES, model_of
from tim_plugin import TimError, make_exact, self_test
from tim_plugin.align import logit_blocks
from tim_plugin.data.sampling_sets import SamplingSets
from tim_plugin.engine.selftest import check_trainer
from tim_plugin.engine.weights import WeightLoader
from tim_plugin.exact import scores
from tim_plugin.exact.model import is_exact


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_are_the_stock_models(family, layout):
    ids = token_ids(2, 90)
    real = torch.arange(90) >= torch.tensor([[0], [31]])
    inputs = {"attention_mask": real.long()} if layout == "padded" else {"position_ids": torch.arange(90)[None] % 77}
    results = []
    for model in (model_of(family), model_of(family, exact=False).double()):
        if not is_exact(model) and family == "gemma2":  # transformers' sdpa leaves the cap out
            model.float().set_attn_implementation("eager")  # whose float64 mask gives NaN
        if layout == "packed" and not is_exact(model):  # some stock models let packed sequences see each other
            logits = torch.cat([model(part, use_cache=False).logits for part in ids.split(77, 1)], 1)[real]
        else:
            logits = model(ids, **inputs, use_cache=False).logits[real]
        logits.log_softmax(-1).gather(1, ids[real][:, None]).mean().backward()
        results.append({"logits": logits, **{name: value.grad for name, value in model.named_parameters()}})
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next"])
def test_checkpointing_recomputes_with_the_same_kernels(family, reentrant):
    model = model_of(family, torch.bfloat16).train()
    expected = step(model, token_ids())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_identical(step(model, token_ids()), expected)


def test_other_models_are_left_alone_even_with_the_same_config():
    model = model_of("qwen3_moe", exact=False)
    sibling = AutoModelForCausalLM.from_config(model.config)
    before, names = step(sibling, token_ids()), list(model.state_dict())
    make_exact(model)
    make_exact(model)
    with pytest.raises(IndexError):  # an error must not leave the kernels switched on
        model(torch.tensor([[10**6]]))
    assert_identical(step(sibling, token_ids()), before)
    assert is_exact(model) and not is_exact(sibling) and list(model.state_dict()) == names


def test_a_copy_is_exact_and_has_its_own_weights():
    model = model_of("granitemoe")
    expected, twin = model(token_ids()).logits, copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert is_exact(twin) and torch.equal(twin(token_ids()).logits, expected)


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "qwen3_5_text"])
def test_transformers_own_generate_still_works(family):
    ids, mask = token_ids(2, 25), (torch.arange(25) >= torch.tensor([[0], [4]])).long()
    options = {"attention_mask": mask, "max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(
        model_of(family).generate(ids, **options), model_of(family, exact=False).generate(ids, **options)
    )


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("jamba", {}, "(recurrent|linear_attention) layers"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "RoPE"),
    ],
)
def test_what_cannot_be_exact_is_refused_untouched(family, settings, message):
    model = tiny(family, **settings)
    with pytest.raises(TimError, match=f"{family} cannot be made exact: .*{message}"):
        make_exact(model)
    assert not is_exact(model)


def test_bad_use_is_named():
    with pytest.raises(TimError, match="got Linear"):
        make_exact(torch.nn.Linear(1, 1))
    with pytest.raises(TimError, match="not a 4-D mask"):
        model_of("llama")(token_ids(1, 3), attention_mask=torch.ones(1, 1, 3, 3))
    with pytest.raises(TimError, match=r"attention dropout is 0\.1"):
        model_of("gpt2").train()(token_ids())
    model = model_of("llama")
    model.model.norm.register_forward_hook(lambda _, args, out: torch.einsum("btd->btd", out))
    with pytest.raises(TimError, match="calls einsum"):
        model(token_ids())


def test_the_self_test_names_the_first_module_that_depends_on_the_batch():
    model = model_of("qwen3_moe")
    assert len(self_test(model).trajectories) == 4
    for layer in model.model.layers[1:]:
        layer.self_attn.o_proj.register_forward_hook(lambda _, args, out: out.nextafter(out + (out.shape[1] > 50)))
    with pytest.raises(TimError, match=r"model\.layers\.1\.self_attn\.o_proj \(Linear\) is the first module"):
        self_test(model)
    with pytest.raises(TimError, match="self-test failed"):
        self_test(model_of("qwen3_moe", exact=False))


def test_the_self_test_finds_a_trainer_with_other_weights():
    evidence, trainer = self_test(model_of("llama"), stages=["cpu"] * 2), model_of("llama")
    check_trainer(trainer, evidence)
    trainer.model.layers[2].mlp.up_proj.weight.data[0, 0] += 1e-3
    with pytest.raises(TimError, match=r"model\.layers\.2\.mlp\.up_proj"):
        check_trainer(trainer, evidence)


def test_a_lora_trainer_agrees_with_an_engine_that_serves_its_adapter():
    config = LoraConfig(r=3, lora_alpha=7, target_modules="all-linear", init_lora_weights=False)
    trainer = get_peft_model(model_of("llama", torch.bfloat16, exact=False), config, autocast_adapter_dtype=False)
    make_exact(trainer)
    engine = model_of("llama", torch.bfloat16)
    with pytest.raises(TimError, match=r"layers\.0\.self_attn\.q_proj"):
        check_trainer(trainer, self_test(engine))
    WeightLoader(engine).load_adapter(get_peft_model_state_dict(trainer).items(), config.to_dict())
    check_trainer(trainer, self_test(engine))


@pytest.mark.parametrize("with_sets", [False, True])
def test_blockwise_scores_match_float64(with_sets, monkeypatch):
    monkeypatch.setattr(logit_blocks, "_BLOCK_LOGITS", 4 * 96)
    torch.manual_seed(0)
    logits, tokens, temperature = torch.randn(2, 9, 96, requires_grad=True), token_ids(), torch.rand(2, 9) + 0.5
    kept = (torch.rand(2, 9, 96) < (0.5 if with_sets else 2)).scatter(2, tokens[..., None], True)
    sets = SamplingSets.from_mask(kept.flatten(0, 1)) if with_sets else None
    wide = logits.detach().double().requires_grad_()
    probs = (wide / temperature[..., None]).softmax(-1)
    expected = [
        (probs.gather(2, tokens[..., None])[..., 0] / (probs * kept).sum(-1)).log(),
        -probs.xlogy(probs).sum(-1),
    ]
    found = scores.exact_scores(logits, tokens, temperature, sets)
    for log_probs, entropy in (found, expected):
        (log_probs - 2 * entropy).sum().backward()
    torch.testing.assert_close([*found, logits.grad], [each.float() for each in (*expected, wide.grad)])
