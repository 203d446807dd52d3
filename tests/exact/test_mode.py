"""No sum over floating-point values reaches a stock kernel unnoticed."""

import warnings

import pytest
import torch
from torch.nn import functional
from torch.overrides import get_overridable_functions

from tests.align.models import token_ids
from tests.exact.models import model_of
from tim_plugin import TimError
from tim_plugin.exact import kernels
from tim_plugin.exact.mode import exact_kernels

# Ways to call a function that is known only by name. x is square, and has a batch of 4.
CALLS = [
    lambda x: (x,),
    lambda x: (x, 0),
    lambda x: (x, -1),
    lambda x: (x, 2),
    lambda x: (x, 2, -1),
    lambda x: (x, [4]),
    lambda x: (x, x),
    lambda x: (x, x, x),
    lambda x: (x[0],),
    lambda x: (x[0], x[0]),
    lambda x: (x[0], x[0, 0]),
    lambda x: (x[0], x, x),
    lambda x: (x[0], x[0], x[0]),
    lambda x: (x[0, 0], x[0], x[0, 0]),
    lambda x: (x[0, 0], x[0, 1]),
    lambda x: (x[None], x[None]),
    lambda x: ([x[0], x[1]],),
]
# A sum of the whole batch is about no one token, and a CPU takes running sums one row at a time.
STOCK_BY_DESIGN = {"sum", "mean", "cumsum"}


def adds_up(function, call):
    """Whether an element of the result depends on more inputs than an elementwise function could have."""
    x = (torch.rand(4, 4, 4, generator=torch.Generator().manual_seed(0)) / 5 + torch.eye(4) / 2).requires_grad_()
    try:
        out = function(*call(x * 1))
        out = out[-1] if isinstance(out, tuple) else out
        return torch.autograd.grad(out.flatten()[-1].real, x)[0].nan_to_num().count_nonzero() > 3
    except Exception:  # this is not how it is called
        return False


def test_every_torch_function_that_adds_values_up_is_redirected_or_refused(monkeypatch):
    used, backend, found, missed = [], kernels.backend, set(), set()
    monkeypatch.setattr(kernels, "backend", lambda device: used.append(device) or backend(device))
    functions = {each for group in get_overridable_functions().values() for each in group}
    with warnings.catch_warnings(action="ignore"):
        for function in functions:
            name = function.__name__
            if name.startswith(("fbgemm", "quantized", "miopen")):  # these read their arguments as raw pointers
                continue
            for call in (call for call in CALLS if adds_up(function, call)):
                found.add(name)
                used.clear()
                try:
                    with exact_kernels():
                        out = function(*call(torch.rand(4, 4, 4) / 5 + torch.eye(4) / 2))
                except TimError:
                    continue
                is_loss = name.endswith(("loss", "entropy", "logits", "kl_div")) and not out.dim()
                if not used and not is_loss:
                    missed.add(name)
    assert len(found) > 100 and {"logsumexp", "norm", "var", "tensordot", "linalg_vector_norm", "conv2d"} <= found
    assert missed == STOCK_BY_DESIGN, sorted(missed)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("logsumexp", lambda x: x.logsumexp(-1)),
        ("norm", lambda x: torch.norm(input=x, dim=-1)),
        ("normalize", lambda x: functional.normalize(x, dim=-1)),
        ("mm", lambda x: torch.ops.aten.mm.default(x[0], x[0].T)),
        ("embedding_bag", lambda x: functional.embedding_bag(torch.tensor([[0, 1]]), x[0])),
        ("cross_entropy", lambda x: functional.cross_entropy(x[0], torch.arange(9), reduction="none")),
    ],
)
def test_in_a_model_the_error_names_the_function(name, call):
    model = model_of("llama")
    model.model.norm.register_forward_hook(lambda _, args, out: out + call(out).mean())
    with pytest.raises(TimError, match=f"calls {name}.*no batch-invariant kernel"):
        model(token_ids())


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.sum(1),
        lambda x: x.sum(axis=-1),
        lambda x: x.mean((0, 2), keepdim=True),
        lambda x: torch.sum(x, [-1, 1]),
        lambda x: x[0, 0].mean(0),
        lambda x: x.softmax(1),
        lambda x: functional.log_softmax(x, dim=0),
    ],
)
def test_sums_and_softmax_take_the_kernels_along_any_dimension(call, monkeypatch):
    used, backend, x = [], kernels.backend, torch.randn(3, 5, 7)
    monkeypatch.setattr(kernels, "backend", lambda device: used.append(device) or backend(device))
    with exact_kernels():
        found = call(x)
    torch.testing.assert_close(found, call(x.double()).float())
    assert used


@pytest.mark.parametrize("width", [1, 2, 8, 37])
def test_the_running_sum_of_a_gpu(width):
    x = torch.randn(5, width)
    torch.testing.assert_close(kernels.running_sum(x), x.double().cumsum(-1).float())


def test_whole_numbers_and_a_models_own_losses_are_left_alone():
    ids, losses = token_ids(), []
    for model in (model_of("qwen3_moe"), model_of("qwen3_moe", exact=False)):
        output = model(ids, attention_mask=torch.ones_like(ids), labels=ids, output_router_logits=True)
        losses.append([output.loss, output.aux_loss])
    torch.testing.assert_close(*losses)
    with exact_kernels():
        assert torch.tensor([[2, 3]]).prod(-1).item() == 6
