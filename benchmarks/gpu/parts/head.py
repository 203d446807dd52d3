"""The float32 head, whole and in blocks, forward and backward."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.sheet import Sheet, named
from tests.fixtures.accuracy import BF16_GRADIENT, FLOAT32, error, errors, randoms
from tests.fixtures.shapes import SIZES
from tim_plugin.align import head_passes
from tim_plugin.align.head import fp32_linear
from tim_plugin.align.head_log_probs import head_log_probs
from tim_plugin.align.products import has_mixed_mm
from tim_plugin.data.sampling_sets import SamplingSets

_TEMPERATURE = 0.7
_CAP = 30.0
_REPEATS = 5


def _inputs(sheet: Sheet, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    sizes = SIZES[sheet.device]
    vocabulary, hidden = sizes.dense.vocabulary, sizes.dense.hidden
    states, weight = randoms(dtype, sheet.device, (sizes.tokens, hidden), (vocabulary, hidden))
    return states, weight * hidden**-0.5, torch.randint(vocabulary, (sizes.tokens,), device=sheet.device)


def _scores(logits: Tensor, tokens: Tensor) -> Tensor:
    """[2, tokens]: the log-probs and the entropy."""
    log_probs = (logits / _TEMPERATURE).log_softmax(-1)
    return torch.stack([log_probs.gather(1, tokens[:, None])[:, 0], -(log_probs.exp() * log_probs).sum(-1)])


def _paths(tokens: Tensor) -> dict[str, Callable[[Tensor, Tensor], Tensor]]:
    return {
        "stock": lambda states, weight: _scores((states @ weight.T).float(), tokens),
        "whole": lambda states, weight: _scores(fp32_linear(states, weight), tokens),
        "in blocks": lambda states, weight: torch.stack(head_log_probs(states, weight, tokens, _TEMPERATURE)),
    }


def accuracy(sheet: Sheet) -> None:
    for dtype in (torch.bfloat16, torch.float16):
        check_paths(sheet, dtype)
        if not sheet.toy:
            sheet.holds(f"{dtype} goes into float32 on tensor cores", has_mixed_mm(torch.device(sheet.device), dtype))
    if not sheet.toy:
        sheet.holds(
            "the Triton kernels give torch's results", head_passes.passes_for(torch.ones(1).cuda()) is not head_passes
        )


def check_paths(sheet: Sheet, dtype: torch.dtype) -> None:
    states, weight, tokens = _inputs(sheet, dtype)
    # One row's worth: float64 logits for the whole micro-batch would take 5 GB for each temporary.
    states, tokens = (each[: SIZES[sheet.device].length] for each in (states, tokens))
    for name, path in _paths(tokens).items():
        value, gradient = errors(path, lambda states, weight: _scores(states @ weight.T, tokens), (states, weight))
        if name != "stock":
            sheet.at_most(f"{dtype}, {name}: error of the log-probs and entropy", value, FLOAT32)
            sheet.at_most(f"{dtype}, {name}: error of the gradients", gradient, BF16_GRADIENT)
        elif dtype == torch.bfloat16:
            sheet.above("control: error of a bf16 head", value, FLOAT32)


def autocast(sheet: Sheet) -> None:
    """A trainer's float32 master weight has to give the logits of the engine's bf16 copy."""
    states, master, _ = _inputs(sheet, torch.float32)
    states = states[: SIZES[sheet.device].length]
    with torch.autocast(sheet.device, torch.bfloat16):
        logits = fp32_linear(states, master)
    truth = states.bfloat16().double() @ master.bfloat16().double().T
    sheet.at_most("under autocast: error of the logits", error(logits, truth), FLOAT32)


def entropy_unused(sheet: Sheet) -> None:
    """The usual update, whose backward pass takes another branch."""
    states, weight, tokens = _inputs(sheet, torch.bfloat16)
    states, tokens = (each[: SIZES[sheet.device].length] for each in (states, tokens))
    value, gradient = errors(
        lambda states, weight: head_log_probs(states, weight, tokens, _TEMPERATURE, entropy=False)[0],
        lambda states, weight: _scores(states @ weight.T, tokens)[0],
        (states, weight),
    )
    sheet.at_most("without the entropy: error of the log-probs", value, FLOAT32)
    sheet.at_most("without the entropy: error of the gradients", gradient, BF16_GRADIENT)


def sets_and_others(sheet: Sheet) -> None:
    """Kept sets for every other token, top ids, a bias and a cap, which all add to the float32 gradient."""
    states, weight, tokens = _inputs(sheet, torch.bfloat16)
    states, tokens = (values[: SIZES[sheet.device].length] for values in (states, tokens))
    [bias] = randoms(torch.bfloat16, sheet.device, weight.shape[:1])
    ids = torch.cat([tokens[:, None], torch.randint(len(weight), (len(tokens), 40), device=sheet.device)], 1)
    kept = torch.zeros(len(tokens), len(weight), dtype=torch.bool, device=sheet.device).scatter_(1, ids, True)
    kept[::2] = True
    options: dict[str, Any] = {"sets": SamplingSets.from_mask(kept), "others": ids[:, 1:], "softcap": _CAP}

    def ours(states: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        log_probs, entropy = head_log_probs(states, weight, tokens, _TEMPERATURE, bias=bias, **options)
        return torch.cat([log_probs, entropy[:, None]], 1)

    def reference(states: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        logits = _CAP * ((states @ weight.T + bias) / _CAP).tanh()
        log_probs = (logits / _TEMPERATURE).masked_fill(~kept, -torch.inf).log_softmax(-1).gather(1, ids)
        return torch.cat([log_probs, _scores(logits, tokens)[1, :, None]], 1)

    value, gradient = errors(ours, reference, (states, weight, bias))
    sheet.at_most("with kept sets: error of the log-probs and entropy", value, FLOAT32)
    sheet.at_most("with kept sets: error of the gradients", gradient, BF16_GRADIENT)


def cost(sheet: Sheet) -> None:
    states, weight, tokens = _inputs(sheet, torch.bfloat16)
    inputs = states.requires_grad_(), weight.requires_grad_()

    def run(path: Callable[[Tensor, Tensor], Tensor], backward: bool) -> None:
        with torch.set_grad_enabled(backward):
            scores = path(*inputs)
            if backward:
                torch.autograd.grad(scores.sum(), inputs)

    for name, backward in (("forward", False), ("forward and backward", True)):
        arms = {arm: functools.partial(run, path, backward) for arm, path in _paths(tokens).items()}
        sheet.time(f"log-probs and entropy of {len(tokens)} tokens, {name}", arms, _REPEATS)
        sheet.memory(f"log-probs and entropy, {name}", arms)


STEPS = named(accuracy, entropy_unused, sets_and_others, autocast, cost)
