"""Makes a model's forward pass return log-probs and entropy in place of logits.

The work happens inside the model's own modules, where FSDP has the head's weight gathered.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tim_plugin.align.head_log_probs import head_log_probs
from tim_plugin.align.logit_blocks import in_blocks, whole_scores
from tim_plugin.align.shadow import shadowed
from tim_plugin.data.sampling_sets import SamplingSets
from tim_plugin.hf.structure import find_head, inside_fsdp

# Logits that show what a model does after its head: one small enough to be linear, two between, and one past any cap.
_PROBE = (1e-3, 1.001, -20.01, 1e6)


class LogitScaling(NamedTuple):
    """The model's logits are softcap(scale · the head's output)."""

    scale: float
    softcap: float | None


def find_logit_scaling(model: nn.Module, forward: Callable[[], Any]) -> LogitScaling | None:
    """Learn it from one call of `forward`, whatever the config calls it.

    None if the head is more than a matrix, as under LoRA, or the model does something else to its output.
    """
    layer = _plain_head(model)
    if layer is None:
        return None
    probe = torch.tensor(_PROBE)
    with torch.no_grad(), shadowed(layer, "forward", lambda x: probe.to(x.device).repeat(*x.shape[:-1], 1)):
        found = forward().logits.flatten(0, -2)[0].float().cpu()
    if found.shape != probe.shape:
        return None
    scale = (found[0] / probe[0]).item()
    softcap = found[-1].item() if found[-1] < scale * probe[-1] / 2 else None
    expected = (probe * scale / softcap).tanh() * softcap if softcap else probe * scale
    return LogitScaling(scale, softcap) if torch.allclose(found, expected, rtol=1e-5) else None


@contextmanager
def token_scores(
    model: nn.Module,
    tokens: Tensor,
    temperature: Tensor,
    sets: SamplingSets | None,
    scaling: LogitScaling | None,
    from_logits: Callable[..., list[Tensor]] | None = None,
    others: Tensor | None = None,
    entropy: bool = True,
) -> Iterator[None]:
    """Inside, `model(...)` returns {"log_probs", "entropy"}, each float32 and shaped like `tokens`, the next tokens.

    With `scaling`, the head runs in float32 a block at a time. Without, the model's own logits go to `from_logits`.
    With `others`, [..., k] more ids for each token, it also returns their log-probs, as "others".
    Without `entropy`, that is NaN.
    """
    more = tokens.new_empty((*tokens.shape, 0)) if others is None else others
    scores: list[Tensor] = []

    def from_hidden_states(hidden_states: Tensor) -> tuple[Tensor, ...]:
        """Apart, or a gradient of one would bring zeros for the other. Not views, which can lose FSDP's hooks."""
        assert layer is not None and scaling is not None
        options = {"bias": layer.bias, "sets": sets, "others": more, "entropy": entropy, **scaling._asdict()}
        return tuple(map(torch.clone, head_log_probs(hidden_states, layer.weight, tokens, temperature, **options)))

    def take(_: nn.Module, args: object, output: tuple[Tensor, Tensor]) -> Tensor:
        scores.extend(output)
        return torch.zeros_like(output[0])  # for the model to scale and cap, unused

    def finish(_: nn.Module, args: object, output: Any) -> dict[str, Tensor]:
        if from_logits and not scores:
            whole = from_logits(output.logits, tokens, temperature, sets, entropy)
            return dict(zip(("log_probs", "entropy"), whole, strict=True))
        scored, score = torch.cat([tokens[..., None], more], -1), functools.partial(whole_scores, entropy=entropy)
        log_probs, entropies = scores or in_blocks(score, output.logits, scored, temperature, sets)
        found = {"log_probs": log_probs[..., 0], "entropy": entropies}
        return found if others is None else found | {"others": log_probs[..., 1:]}

    with ExitStack() as stack:
        if scaling and (layer := _plain_head(model)) is not None:
            stack.enter_context(shadowed(layer, "forward", from_hidden_states))
            stack.enter_context(find_head(model).register_forward_hook(take))
        # Ahead of FSDP's hook, which has to see the tensors that the backward pass starts from.
        stack.enter_context(inside_fsdp(model).register_forward_hook(finish, prepend=True))
        yield


def _plain_head(model: nn.Module) -> nn.Linear | None:
    head = inside_fsdp(find_head(model))
    return head if isinstance(head, nn.Linear) and type(head).forward is nn.Linear.forward else None
