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
from tim_plugin.data.placed_sets import PlacedSets, by_position
from tim_plugin.data.sampling_sets import SamplingSets
from tim_plugin.hf.structure import find_head, inside_fsdp, whole_models

# Logits that show what a model does after its head: one small enough to be linear, two between, and one past any cap.
_PROBE = (1e-3, 1.001, -20.01, 1e6)
NEEDS_WHOLE_LOGITS = (
    "the head has an adapter, or the model changes its output in an unknown way, so the full float32 logits would be "
    "built, which takes more memory than veRL uses"
)


class LogitScaling(NamedTuple):
    """The model's logits are softcap(scale · the head's output), cut to the first `vocabulary` if that is given."""

    scale: float
    softcap: float | None
    vocabulary: int | None = None


def find_logit_scaling(model: nn.Module, forward: Callable[[], Any]) -> LogitScaling | None:
    """Learn it from one call of `forward`, whatever the config calls it.

    None if the head is more than a matrix, as under LoRA, or the model does something else to its output.
    """
    layer = _plain_head(model)
    if layer is None:
        return None
    # The whole vocabulary, with no two alike, so that a model which cuts, masks or moves some logits shows it.
    size = layer.out_features
    probe = torch.tensor(_PROBE).repeat(size)[:size] * torch.linspace(1, 1.5, size)

    def head(hidden_states: Tensor) -> Tensor:
        device = "cpu" if hidden_states.is_meta else hidden_states.device
        return probe.to(device, copy=True).view(*[1] * (hidden_states.dim() - 1), size)

    with torch.no_grad(), shadowed(layer, "forward", head):
        logits = forward().logits
    if logits is None or not len(_PROBE) <= logits.numel() == logits.shape[-1] <= size:
        return None
    found = logits.flatten().float().cpu()
    scale = (found[0] / probe[0]).item()
    expected = probe[: len(found)] * scale
    largest = len(_PROBE) - 1
    if found[largest] < expected[largest] / 2:
        softcap = found[largest].item()
    else:
        softcap = None
    if softcap:
        expected = (expected / softcap).tanh() * softcap
    if not (scale > 0 and torch.allclose(found, expected, rtol=1e-5)):
        return None
    return LogitScaling(scale, softcap, len(found) if len(found) < size else None)


def skeleton_logit_scaling(model: nn.Module) -> LogitScaling | None:
    """Returns the same for a model on the meta device, whose decoder layers cannot run and are left out."""
    whole, *_, decoder = whole_models(model)
    ids = torch.zeros(1, 1, dtype=torch.long)
    embedded = whole.get_input_embeddings()(ids.to("meta"))
    with shadowed(decoder, "forward", lambda *_, **__: _DecoderOutput([embedded])):
        return find_logit_scaling(whole, lambda: whole(input_ids=ids, use_cache=False))


class _DecoderOutput(list[Tensor]):
    """The last hidden state, by name or by index. Whatever else a model's own output class has is None."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


@contextmanager
def token_scores(
    model: nn.Module,
    tokens: Tensor,
    temperature: Tensor,
    sets: SamplingSets | PlacedSets | None,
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
        """The outputs are computed separately, or a gradient of one would bring zeros for the other.

        Not views, which can lose FSDP's hooks.
        """
        assert layer is not None and scaling is not None
        options = {"bias": layer.bias, "sets": sets, "others": more, "entropy": entropy, **scaling._asdict()}
        return tuple(map(torch.clone, head_log_probs(hidden_states, layer.weight, tokens, temperature, **options)))

    def take(_: nn.Module, args: object, output: tuple[Tensor, Tensor]) -> Tensor:
        scores.extend(output)
        return torch.zeros_like(output[0])  # for the model to scale and cap, unused

    def named_scores(output: Any) -> dict[str, Tensor]:
        if from_logits and not scores:
            whole = from_logits(output.logits, tokens, temperature, by_position(sets), entropy)
            return dict(zip(("log_probs", "entropy"), whole, strict=True))
        scored = torch.cat([tokens[..., None], more], -1)
        score = functools.partial(whole_scores, entropy=entropy)
        log_probs, entropies = scores or in_blocks(score, output.logits, scored, temperature, by_position(sets))
        found = {"log_probs": log_probs[..., 0], "entropy": entropies}
        return found if others is None else found | {"others": log_probs[..., 1:]}

    def finish(_: nn.Module, args: object, output: Any) -> dict[str, Tensor]:
        """The results are not views, since FSDP2 warns about those."""
        return {name: values.clone() for name, values in named_scores(output).items()}

    with ExitStack() as stack:
        if scaling and (layer := _plain_head(model)) is not None:
            stack.enter_context(shadowed(layer, "forward", from_hidden_states))
            stack.enter_context(find_head(model).register_forward_hook(take))
        # Ahead of FSDP's hook, which has to see the tensors that the backward pass starts from.
        stack.enter_context(inside_fsdp(model).register_forward_hook(finish, prepend=True))
        yield


def _plain_head(model: nn.Module) -> nn.Linear | None:
    head = inside_fsdp(find_head(model))
    if isinstance(head, nn.Linear) and type(head).forward is nn.Linear.forward:
        return head
    return None
