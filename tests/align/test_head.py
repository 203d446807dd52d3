import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.align.models import assert_identical, step, tiny, token_ids
from tim_plugin import TimError, use_fp32_lm_head
from tim_plugin.align import head, products
from tim_plugin.align.head_check import log_probs_are_float32, watch_lm_head
from tim_plugin.align.head_log_probs import head_log_probs
from tim_plugin.data.sampling_sets import SamplingSets

BF16 = torch.bfloat16


def run(model):
    """The logits, and what went into the head as bf16 values in float64."""
    seen = []
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        logits = model(input_ids=token_ids()).logits
    return logits, seen[0].bfloat16().double()


def assert_float32_accurate(logits, expected):
    assert logits.dtype == torch.float32
    torch.testing.assert_close(logits.double(), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "settings", "after"),
    [
        ("qwen3", {}, lambda logits: logits),
        ("granite", {"logits_scaling": 6.0}, lambda logits: logits / 6),
        ("gemma2", {"final_logit_softcapping": 3.0}, lambda logits: 3 * (logits / 3).tanh()),
    ],
)
def test_logits_match_float64_before_and_after_a_weight_update(family, settings, after):
    model = tiny(family, BF16, **settings)
    state = {name: (value.dtype, value.data_ptr()) for name, value in model.state_dict().items()}
    use_fp32_lm_head(model)
    use_fp32_lm_head(model)
    assert state == {name: (value.dtype, value.data_ptr()) for name, value in model.state_dict().items()}
    for each in (model, model, copy.deepcopy(model)):
        each.lm_head.weight.data.mul_(-0.9)
        logits, states = run(each)
        assert_float32_accurate(logits, after(states @ each.lm_head.weight.double().T))


def test_a_float32_master_weight_is_rounded_as_the_engines_copy_is():
    model = tiny("qwen3")
    use_fp32_lm_head(model)
    with torch.autocast("cpu", BF16):
        logits, states = run(model)
    assert_float32_accurate(logits, states @ model.lm_head.weight.bfloat16().double().T)
    logits.sum().backward()
    torch.testing.assert_close(model.lm_head.weight.grad[0].double(), states.sum((0, 1)), rtol=2**-8, atol=1e-5)


def test_tied_embeddings_keep_their_type_and_get_both_gradients():
    tied, untied = tiny("qwen3", BF16, tie_word_embeddings=True), tiny("qwen3", BF16, tie_word_embeddings=False)
    untied.load_state_dict(tied.state_dict())
    for model in (tied, untied):
        use_fp32_lm_head(model)
    assert tied.lm_head.weight is tied.model.embed_tokens.weight
    assert tied.model.embed_tokens(token_ids()).dtype == BF16
    parts, name = step(untied, token_ids()), "model.embed_tokens.weight"
    assert parts[name].any() and parts["lm_head.weight"].any()
    assert_identical(step(tied, token_ids())[name], parts[name] + parts["lm_head.weight"])


@pytest.mark.parametrize("head_first", [False, True])
@pytest.mark.parametrize("saved", [False, True], ids=["lora on the head", "modules_to_save"])
def test_peft(head_first, saved):
    model = tiny("qwen3", BF16)
    if head_first:
        use_fp32_lm_head(model)
    options = {"modules_to_save": ["lm_head"]} if saved else {}
    targets = ["q_proj"] if saved else ["lm_head"]
    model = get_peft_model(
        model, LoraConfig(r=2, lora_alpha=2, target_modules=targets, init_lora_weights=False, **options)
    )
    if not head_first:
        use_fp32_lm_head(model)
    layer = model.get_output_embeddings()
    trained = layer.modules_to_save.default.weight if saved else layer.lora_B.default.weight
    trained.data.mul_(0.5)
    weight = trained.double()
    if not saved:
        weight = layer.base_layer.weight.double() + weight @ layer.lora_A.default.weight.double()
    logits, states = run(model)
    assert_float32_accurate(logits, states @ weight.T)
    logits.square().sum().backward()
    assert trained.grad.any()


def operands(dtype):
    torch.manual_seed(0)
    low = [torch.randn(shape).to(dtype).requires_grad_() for shape in ((2, 5, 16), (300, 16), (300,))]
    return low, [value.detach().double().requires_grad_() for value in low]


def assert_gradients_round_to(low, wide):
    for ours, exact in zip(low, wide, strict=True):
        torch.testing.assert_close(ours.grad.double(), exact.grad, rtol=torch.finfo(ours.dtype).eps, atol=1e-4)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_the_projection_and_its_gradients_across_blocks(dtype, monkeypatch):
    monkeypatch.setattr(products, "_BLOCK_ELEMENTS", 16 * 70)
    low, wide = operands(dtype)
    ours, exact = head.fp32_linear(*low).div_(2), torch.nn.functional.linear(*wide) / 2
    assert_float32_accurate(ours, exact)
    for logits in (ours, exact):
        logits.sin().sum().backward()
    assert_gradients_round_to(low, wide)


@pytest.mark.parametrize("softcap", [None, 4.0])
@pytest.mark.parametrize("with_sets", [False, True])
@pytest.mark.parametrize("outputs", [(0,), (1,), (0, 1)], ids=["log-probs", "entropy", "both"])
def test_blockwise_log_probs_and_entropy_match_float64(softcap, with_sets, outputs):
    low, wide = operands(BF16)
    tokens, temperature, upstream = torch.randint(300, (2, 5)), torch.rand(2, 5) + 0.5, torch.randn(2, 5)
    kept = (torch.rand(2, 5, 300) < (0.01 if with_sets else 2)).scatter(-1, tokens[..., None], True)
    kept[0, 0] = True
    sets = SamplingSets.from_mask(kept.flatten(0, 1)) if with_sets else None
    ours = head_log_probs(*low[:2], tokens, temperature, bias=low[2], scale=0.5, softcap=softcap, sets=sets)

    logits = torch.nn.functional.linear(*wide) * 0.5
    masses = ((softcap * (logits / softcap).tanh() if softcap else logits) / temperature[..., None]).exp()
    probs = masses / masses.sum(-1, keepdim=True)
    exact = (masses.gather(-1, tokens[..., None])[..., 0] / (masses * kept).sum(-1)).log(), -probs.xlogy(probs).sum(-1)
    for index in outputs:
        assert_float32_accurate(ours[index], exact[index])
    for pair in (ours, exact):
        sum((pair[index] * upstream).sum() for index in outputs).backward()
    assert_gradients_round_to(low, wide)


def test_blockwise_log_probs_refuse_a_token_outside_the_vocabulary():
    with pytest.raises(TimError, match="from 0 to 299"):
        head_log_probs(*operands(BF16)[0][:2], torch.full((2, 5), 300))


def test_the_watch_sees_what_runs():
    def watched(model, forward):
        with watch_lm_head(model) as watch:
            forward(token_ids())
        return watch.float32

    model = tiny("granite", BF16, logits_scaling=6.0)
    assert watched(model, model) is False
    with model.lm_head.register_forward_hook(lambda _, args, logits: logits.float()):
        assert watched(model, model) is False
    use_fp32_lm_head(model)
    assert watched(model, model) is True
    assert watched(model, model.model) is None


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
def test_an_engines_head_shows_in_its_log_probs(dtype):
    logits = (4 * torch.randn(32, 500, generator=torch.Generator().manual_seed(0))).to(dtype)
    top_two = (logits.float() / 0.7).log_softmax(-1).topk(2).values
    assert log_probs_are_float32(top_two, 0.7) is (dtype == torch.float32)
    assert log_probs_are_float32(top_two[:3], 0.7) is None


def test_heads_that_cannot_be_switched_are_refused():
    model = tiny("qwen3")
    with pytest.raises(TimError, match="Qwen3Model has no output head"):
        use_fp32_lm_head(model.model)
    model.lm_head.forward = lambda states: states
    with pytest.raises(TimError, match="another library"):
        use_fp32_lm_head(model)
    model.lm_head = torch.nn.Sequential(torch.nn.Linear(32, 96))
    with pytest.raises(TimError, match="is a Sequential"):
        use_fp32_lm_head(model)
