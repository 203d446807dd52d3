import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from transformers import AutoConfig, AutoModelForCausalLM
from verl.workers.engine.fsdp.utils import unfuse_moe_params

from tim_plugin import TimError
from tim_plugin.engine.weights import WeightLoader

IDS = torch.tensor([[4, 5, 6, 7, 8, 9]])


@pytest.fixture
def models(tiny_moe):
    engine = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tiny_moe))
    return AutoModelForCausalLM.from_pretrained(tiny_moe), engine.eval()


def sent(trainer):
    return list(unfuse_moe_params(trainer.state_dict().items()))


def test_experts_sent_one_by_one_are_packed_again(models):
    trainer, engine = models
    WeightLoader(engine).load(sent(trainer))
    assert torch.equal(engine(IDS).logits, trainer(IDS).logits)


def test_an_incomplete_or_foreign_sync_is_refused(models):
    trainer, engine = models
    with pytest.raises(TimError, match=r"left out 2 .*experts.gate_up_proj"):
        WeightLoader(engine).load(item for item in sent(trainer) if ".3.up_proj" not in item[0])
    with pytest.raises(TimError, match=r"sent other.weight"):
        WeightLoader(engine).load([("other.weight", torch.zeros(1))])


def test_coarser_formats_give_a_larger_mismatch(models):
    trainer, engine = models
    errors = []
    for scheme in ("int8", "fp8", "int4"):
        WeightLoader(engine, scheme).load(sent(trainer))
        errors.append((engine(IDS).logits - trainer(IDS).logits).abs().mean().item())
    assert 0 < errors[0] < errors[1] < errors[2]
    assert len(engine.model.layers[0].mlp.experts.down_proj[0, 0].unique()) <= 15
    assert torch.equal(engine.lm_head.weight, trainer.lm_head.weight)
    assert torch.equal(engine.model.layers[0].mlp.gate.weight, trainer.model.layers[0].mlp.gate.weight)


def test_an_adapter_matches_peft_and_replaces_the_one_before(models):
    trainer, engine = models
    loader = WeightLoader(engine)
    loader.load(sent(trainer))
    config = LoraConfig(r=4, lora_alpha=12, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    trainer = get_peft_model(trainer, config)
    for _ in range(2):
        loader.load_adapter(get_peft_model_state_dict(trainer).items(), config.to_dict())
    torch.testing.assert_close(engine(IDS).logits, trainer(IDS).logits)
    with pytest.raises(TimError, match=r"use_dora.*lora.merge=true"):
        loader.load_adapter([], config.to_dict() | {"use_dora": True})
